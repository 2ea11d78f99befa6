"""For testing code that uses torch_ep: a reference, and many ranks on one machine."""

from torch_ep.testing._capture import capture
from torch_ep.testing._ranks import run_ranks
from torch_ep.testing._reference import reference_moe

__all__ = ["capture", "reference_moe", "run_ranks"]
