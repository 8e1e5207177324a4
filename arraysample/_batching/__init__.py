"""Nested and ragged batches. Nothing here uses a sampler."""
