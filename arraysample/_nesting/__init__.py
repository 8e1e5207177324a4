"""Taking containers apart and putting them back together."""
