"""The `torch` backend: the kernels' stages as torch operations, for any tensor on any device."""
