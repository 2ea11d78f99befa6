"""Lets a selective checkpoint keep a copy of an op's outputs. Torch 2.11 to 2.16 offer a policy no way to ask."""

import inspect
from typing import Any

from torch import Tensor


def _own(saved: Any) -> Any:
    for wrapper in saved if isinstance(saved, (tuple, list)) else ():
        if isinstance(wrapper.val, Tensor):
            wrapper.val = wrapper.val.clone()
            wrapper.version = wrapper.val._version
    return saved


class _CopyingList(list[Any]):
    """What torch 2.11 files an op's outputs in."""

    def append(self, saved: Any) -> None:
        super().append(_own(saved))


class _CopyingDict(dict[int, Any]):
    """What later versions do."""

    def __setitem__(self, index: int, saved: Any) -> None:
        super().__setitem__(index, _own(saved))


def save_copies_of(op: Any) -> None:
    """For a policy to call in forward. It changes only the checkpoint that is asking, which it finds on the stack."""
    from torch.utils.checkpoint import _CachingTorchDispatchMode

    frame = inspect.currentframe()
    while frame is not None:
        mode = frame.f_locals.get("self") if frame.f_code.co_name == "__torch_dispatch__" else None
        if isinstance(mode, _CachingTorchDispatchMode):
            saved = mode.storage[op]
            mode.storage[op] = _CopyingList(saved) if isinstance(saved, list) else _CopyingDict(saved)
            return
        frame = frame.f_back
