"""A handle numbers its rows by the group's `max_tokens`, so it is of no use once the group has grown."""

from torch import Tensor

from torch_ep.backends._contract import Handle
from torch_ep.ops._entry import Entry


def issue(handle: Handle, entry: Entry) -> None:
    # On the storage, which every view and every saved copy of the tensor object shares.
    handle.origins.untyped_storage().torch_ep_serial = entry.serial  # type: ignore[attr-defined]


def accept(op: str, tables: list[Tensor], entry: Entry, serial: int = 0) -> Handle:
    """`serial` is the forward's, if `op` is a backward."""
    handle = Handle(*tables)
    if len(entry.serials) > 1:
        made = serial or getattr(handle.origins.untyped_storage(), "torch_ep_serial", 0)
        if made != entry.serial and made in entry.serials:
            raise ValueError(
                f"{op}: group {entry.name!r} has grown since this handle's dispatch; "
                "give it a max_tokens that is large enough from the start"
            )
    return handle
