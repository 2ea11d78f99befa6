"""`ep::_take_counts`.

An ordered op cannot change its arguments, and a compiler must see every change of a tensor that its graph may read.
So a compiled call counts its rows aside, and the graph itself adds them to the group's counters.
"""

from torch import Tensor

from torch_ep.meta import _counts as meta
from torch_ep.ops import _groups, _library


def _run(like: Tensor, group: str, local_experts: int) -> Tensor:
    entry = _groups.find(group, like)
    with entry.turn:
        counts = entry.untaken.clone()
        entry.untaken.zero_()
    return counts


take_counts = _library.define(meta.SCHEMA, _run, meta.fake)
