"""Adapters for other libraries. Each submodule imports its own; this package imports none."""
