"""Replay buffers: a ring of rows under a slot policy."""
