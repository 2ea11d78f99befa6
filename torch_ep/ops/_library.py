"""Registration, and what the ops' implementations share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_ep.backends._contract import Backend
from torch_ep.ops import _groups, _torch

_library = torch.library.Library("ep", "DEF")

# The arguments that give H, K and L.
_SIZED_BY = {
    "dispatch": ("x", "expert_ids", "local_experts"),
    "combine": ("rows", "handle"),
    "mega_moe": ("x", "expert_ids", "down"),
}


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    function: type[torch.autograd.Function] | None = None,
    weights_at: int | None = None,
) -> _torch.Op:
    """Registers an ordered op.

    `function` is its gradient, and is applied to the dispatch keys followed by the op's arguments. `weights_at` is
    the position of the router weights, in an op that autocast applies to.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.ep, name).default

    def autograd(keys: _torch.KeySet, *args: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(args)
        if torch.is_grad_enabled() and _torch.any_requires_grad(*args):
            if function is not None:
                return function.apply(keys, *args)
        elif _torch.only_device_left(keys):
            return run(*args)  # A second pass through the dispatcher would double its share of the host time.
        return _torch.below_autograd(op, keys, *args)

    for kernel in (run, autograd, _autocast):
        _torch.hide_from_dynamo(kernel)
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, autograd, "Autograd", with_keyset=True)
    scales_at = {at for at, argument in enumerate(op._schema.arguments) if argument.name.endswith("_scales")}
    for device_type in ("cpu", "cuda"):
        key = f"Autocast{device_type.upper()}"
        _library.impl(name, partial(_autocast, op, key, device_type, weights_at, scales_at), key)
    torch.library.register_fake(op, fake, lib=_library)
    _torch.keep_in_order(_library, op)
    return op


def _autocast(
    op: _torch.Op, key: str, device_type: str, weights_at: int | None, scales_at: set[int], *args: Any
) -> Any:
    """Casts tokens, rows and experts down and router weights up, but no scales. Back ends run with autocast off."""
    if weights_at is not None:
        low = torch.get_autocast_dtype(device_type)
        args = tuple(
            arg.to(torch.float32 if position == weights_at and arg.dtype != low else low)
            if isinstance(arg, Tensor)
            and position not in scales_at
            and arg.device.type == device_type
            and arg.dtype in (torch.float32, torch.bfloat16, torch.float16)
            else arg
            for position, arg in enumerate(args)
        )
    return _torch.below_autocast(op, key, *args)


def fitting_backend(op: str, group: str, like: Tensor, hidden: int, top_k: int, experts: int | None = None) -> Backend:
    """The back end for a call, whose sizes must be the ones that the group was made for."""
    config, names = _groups.config(group), _SIZED_BY[op]
    if hidden != config.hidden:
        raise ValueError(f"{op}: {names[0]} has H = {hidden}, but group {group!r} has hidden={config.hidden}")
    if top_k != config.top_k:
        raise ValueError(f"{op}: {names[1]} has K = {top_k}, but group {group!r} has top_k={config.top_k}")
    if experts is not None and experts != config.local_experts:
        raise ValueError(
            f"{op}: {names[2]} gives L = {experts}, but each rank of group {group!r} owns {config.local_experts} "
            f"of num_experts={config.num_experts}"
        )
    return _groups.backend(group, op, like)


def _refuse_tangents(args: tuple[Any, ...]) -> None:
    """The outputs would have none, which counts as a derivative of zero."""
    if any(isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args):
        raise NotImplementedError("torch_ep's ops have no forward-mode derivative; use backward()")


def remember_group(ctx: Any, group: str | None, headroom: int) -> None:
    ctx.group, ctx.headroom, ctx.lifetime = group, headroom, _groups.lifetime(group)


def check_backward(op: str, ctx: Any) -> None:
    # Backward runs in grad mode only under `create_graph=True`, where a silently constant gradient would be wrong.
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{op} has no second derivative; call backward without create_graph=True")
    if ctx.lifetime is not None and ctx.lifetime.closed:
        raise _groups.closed_error(ctx.group)
