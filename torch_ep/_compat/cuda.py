"""The private torch names that the kernels' host code relies on, in 2.11 to 2.16. Torch's own code calls them all.

Their public forms cost a microsecond or more each, which a decoding step feels.
"""

from collections.abc import Callable
from typing import Any

import torch


def device_getter() -> Callable[[], int]:
    """Returns the index of the current device."""
    return torch._C._cuda_getDevice


def raw_stream_getter() -> Callable[[int], int]:
    """From a device's index to the handle of its current stream."""
    return torch._C._cuda_getCurrentRawStream


def allocator() -> Any:
    """From sizes, strides and a dtype to a tensor on the current GPU. It takes plain tuples, and no `torch.Size`."""
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
