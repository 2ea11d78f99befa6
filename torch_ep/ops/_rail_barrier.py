"""`ep::rail_barrier`."""

from torch import Tensor

from torch_ep.meta import _rail_barrier as meta
from torch_ep.ops import _groups, _library


def _run(like: Tensor, group: str, tag: int = 0) -> None:
    meta.check(tag)
    _groups.backend(group, "rail_barrier", like).rail_barrier(tag)


rail_barrier = _library.define(meta.SCHEMA, _run, meta.fake)
