"""A pytest plugin that gives each CuPy array its own allocation, whose bounds compute-sanitizer knows."""

import cupy

cupy.cuda.set_allocator(None)
