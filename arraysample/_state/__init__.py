"""Random streams, state dicts and the file that holds one."""
