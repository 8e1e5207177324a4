"""Trees, samplers, and the policies that choose a buffer's slots."""
