"""The CUDA back end: the kernels of `csrc/`, for one domain."""
