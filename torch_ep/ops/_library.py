"""Registration, and what the ops' autograd functions share."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from torch_ep._compat import autograd, dispatcher, tracing
from torch_ep.meta._arguments import Table
from torch_ep.meta._checks import REAL, strided
from torch_ep.ops import _groups

_library = torch.library.Library("ep", "DEF")

Below = Callable[[Any], Any]  # runs the op on a record of its arguments, below autograd


def define(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    table: Table | None = None,
    function: type[torch.autograd.Function] | None = None,
    ordered: bool = True,
) -> Callable[..., Any]:
    """Registers an op, and returns it. With a `table`, it returns a faster function of the same positional arguments.

    `run` then takes one record of the arguments, and autocast follows the table. `function` is the op's gradient. That
    is applied to a `Below`, the record, its differentiable tensors and its anchor.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.ep, name).default
    shown = "dispatch" if name.startswith("_") else name  # The private ops that have a table are its steps.
    record: Any = table and table.record
    inputs: Any = table and function and attrgetter(*table.differentiable, "anchor")
    bare_apply: Any = function and autograd.bare_apply(function)

    def shortcut(*args: Any) -> Any:
        """Decoding feels a pass through the dispatcher, so a plain eager call makes none."""
        kernel = None if is_dynamo_compiling() or autograd.in_forward_mode() else dispatcher.kernel_for(args)
        if kernel == "device":
            return run(record(*args))
        if kernel == "autograd" and function is not None:
            arguments = record(*args)
            return bare_apply(run, arguments, *inputs(arguments))
        if not is_dynamo_compiling():  # Only tensors that need the dispatcher can be sparse or nested.
            for argument, value in zip(record._fields, args, strict=False):
                if isinstance(value, Tensor):
                    strided(shown, argument, value)
        return op(*args)

    def on_device(*args: Any) -> Any:
        return run(record(*args)) if record else run(*args)

    def redispatch(keys: dispatcher.KeySet, arguments: Any) -> Any:
        return dispatcher.below_autograd(op, keys, *arguments._replace(anchor=None))

    def on_autograd(keys: dispatcher.KeySet, *args: Any) -> Any:
        if autograd.in_forward_mode():
            _refuse_tangents(args)
        direct = dispatcher.only_device_left(keys)  # A second pass through the dispatcher would double its cost.
        tracked = torch.is_grad_enabled() and dispatcher.any_requires_grad(*args)
        if tracked and function is not None:
            arguments = record(*args)
            if direct:
                return bare_apply(run, arguments, *inputs(arguments))
            return function.apply(partial(redispatch, keys), arguments, *inputs(arguments))
        if direct and not tracked:
            return on_device(*args)
        return dispatcher.below_autograd(op, keys, *args)

    def on_fakes(*args: Any) -> Any:
        if any(isinstance(arg, Tensor) and type(arg) not in REAL for arg in args):
            tracing.prepare(_library)
        return fake(*args)

    call = shortcut if table else op
    for kernel in (shortcut, on_device, on_autograd, _autocast):
        tracing.hide_from_dynamo(kernel)
    _library.impl(name, on_device, "CompositeExplicitAutograd")
    _library.impl(name, on_autograd, "Autograd", with_keyset=True)
    casts = {at: role.cast for at, role in enumerate(table.roles.values()) if role.cast} if table else {}
    for device_type in ("cpu", "cuda"):
        key = f"Autocast{device_type.upper()}"
        _library.impl(name, partial(_autocast, call, key, device_type, casts), key)
    torch.library.register_fake(op, on_fakes, lib=_library)
    if ordered:
        tracing.keep_in_order(_library, op)
    return call


def define_alias(schema: str, expand: Callable[..., Any]) -> None:
    """Registers an op that stands for others."""
    _library.impl(_library.define(schema), expand, "CompositeImplicitAutograd")


def _autocast(call: Callable[..., Any], key: str, device_type: str, casts: Mapping[int, str], *args: Any) -> Any:
    """Back ends run with autocast off."""
    low, cast = torch.get_autocast_dtype(device_type), list(args)
    for at, kind in casts.items():
        tensor = args[at] if at < len(args) else None  # The dispatcher drops trailing defaults.
        if tensor is None or tensor.dtype == low or tensor.device.type != device_type:
            continue
        if tensor.dtype in (torch.float32, torch.bfloat16, torch.float16):
            cast[at] = tensor.to(torch.float32 if kind == "wide" else low)
    return dispatcher.below_autocast(call, key, *cast)


def _refuse_tangents(args: tuple[Any, ...]) -> None:
    """The outputs would have none, which counts as a derivative of zero."""
    if any(isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args):
        raise NotImplementedError("torch_ep's ops have no forward-mode derivative; use backward()")


def remember(ctx: Any, arguments: Any, output: Tensor) -> None:
    """Keeps what every backward op takes last. An eager backward also keeps its group from being collected."""
    entry = _groups.current.scope.named.get(arguments.group) if type(output) in REAL else None
    ctx.entry = entry
    ctx.call = arguments.group, arguments.headroom, arguments.tag, arguments.serial if entry is None else entry.serial


def check_backward(op: str) -> None:
    # Backward runs in grad mode only under `create_graph=True`, where a silently constant gradient would be wrong.
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{op} has no second derivative; call backward without create_graph=True")


def gradients(table: Table, **by_name: Tensor | None) -> tuple[Tensor | None, ...]:
    """What a `function` of `define` returns from backward."""
    return None, None, *map(by_name.get, table.differentiable), None
