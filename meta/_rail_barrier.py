"""`rail_barrier`."""

from torch import Tensor

from . import _checks

# `like` gives the device; Inductor also cannot lower an op that has no tensor.
SCHEMA = "rail_barrier(Tensor like, str group, int tag=0, SymInt serial=0) -> ()"


def check(tag: int) -> None:
    _checks.in_range("rail_barrier", "tag", tag, 0, _checks.MAX_TAG)


def fake(like: Tensor, group: str, tag: int = 0, serial: int = 0) -> None:
    check(tag)
