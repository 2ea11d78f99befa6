"""The selective-checkpoint policy."""

from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy, _CachingTorchDispatchMode


def checkpoint_policy(ctx: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """For `create_selective_checkpoint_contexts`: saves the `ep` ops and `topk`, and recomputes everything else.

    A compiled checkpoint never reruns an `ep` op and a plain eager one does, so a rank that falls back to eager would
    go out of step. Under this policy neither does. Saving `topk` keeps rounding from changing the routing in backward.
    """
    if getattr(op, "namespace", None) == "ep" or op is torch.ops.aten.topk.default:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


@torch.library.register_torch_dispatch("aten::topk", _CachingTorchDispatchMode)
def _topk_with_own_values(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Routers often normalise `topk`'s values in place, and a selective checkpoint refuses a saved value that changed.

    So the checkpoint keeps the original and the router gets a copy. A trace has no in-place ops and needs none.
    """
    values, indices = mode.__torch_dispatch__(func, types, args, kwargs)
    return (values if get_proxy_mode() else values.clone()), indices
