"""`collate` and its inverse."""
