"""`ep::rail_barrier`."""

from torch import Tensor

from torch_ep.backends._contract import Call
from torch_ep.backends._signature import Signature
from torch_ep.meta import _rail_barrier as meta
from torch_ep.ops import _groups, _library


def _run(like: Tensor, group: str, tag: int = 0, serial: int = 0) -> None:
    meta.check(tag)
    entry = _groups.find(group, like)
    with entry.turn:
        entry.backend("rail_barrier", like, Call(0, Signature()), ()).rail_barrier(tag)


rail_barrier = _library.define(meta.SCHEMA, _run, meta.fake)
