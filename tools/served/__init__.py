"""Running the copies of the miniatures with real kernels. See `__main__.py`."""
