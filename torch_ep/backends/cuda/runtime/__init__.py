"""Plumbing that knows nothing of experts: compiling, loading and launching kernels, and laying out their structs."""

from torch_ep.backends.cuda.runtime.compile import Source
from torch_ep.backends.cuda.runtime.driver import kernel

__all__ = ["Source", "kernel"]
