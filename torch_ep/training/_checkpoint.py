"""The selective-checkpoint policy."""

from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from torch_ep._compat import checkpoint
from torch_ep.ops._counts import take_counts


def checkpoint_policy(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """For `create_selective_checkpoint_contexts`: saves the `ep` ops and `topk`, and recomputes everything else.

    A compiled checkpoint never reruns an `ep` op and a plain eager one does, so a rank that falls back to eager would
    go out of step. Under this policy neither does. Saving `topk` keeps rounding from changing the routing in backward.
    """
    if op is torch.ops.aten.topk.default:
        # Routers often normalise its values in place, and a checkpoint refuses a saved value that has changed.
        if ctx is not None and not ctx.is_recompute and get_proxy_mode() is None:  # A trace has no in-place ops.
            checkpoint.save_copies_of(op)
        return CheckpointPolicy.MUST_SAVE
    if op is take_counts:
        return CheckpointPolicy.MUST_RECOMPUTE  # Saved counts would be added a second time.
    if getattr(op, "namespace", None) == "ep":
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE
