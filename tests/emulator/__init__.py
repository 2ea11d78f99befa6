"""An emulated Hopper GPU, on which the real kernels and their host code run with CPU tensors. See docs/emulator.md."""

from tests.emulator._device import BLACKWELL, HOPPER, KernelError, emulated
from tests.emulator._setups import Emulated, runner

__all__ = ["BLACKWELL", "HOPPER", "Emulated", "KernelError", "emulated", "runner"]
