"""`ep::mega_moe` and its backward."""

import math
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from torch_ep._compat import autograd
from torch_ep._lora import LoRA
from torch_ep.backends import _formats
from torch_ep.backends._contract import Call, Experts, Gradients, MatrixSums, Needs
from torch_ep.backends._signature import Signature
from torch_ep.meta import _mega_moe as meta
from torch_ep.meta._activations import Activation
from torch_ep.meta._checks import REAL
from torch_ep.meta._quantized import refuse_gradient
from torch_ep.ops import _groups, _library, _sums

_TABLE = meta.TABLE
_FORMATS = {"": "", "FP8": "FP8 experts", "MXFP4": "MXFP4 experts"}
_GRADIENT_OF = {name: role.gradient for name, role in _TABLE.roles.items() if role.gradient}
_OF_EXPERTS = {name for name, gradient in _GRADIENT_OF.items() if gradient not in ("x", "weights")}
_tensors_of, _settings_of = attrgetter(*_TABLE.tensors), attrgetter(*_TABLE.settings)


def _experts(arguments: meta.Arguments) -> Experts:
    limit = math.inf if arguments.limit is None else arguments.limit
    activation = Activation(arguments.activation, arguments.alpha, limit, arguments.up_offset)
    gate_up, up, down = arguments.gate_up, arguments.up, arguments.down
    gate_up_scales, up_scales, down_scales = arguments.gate_up_scales, arguments.up_scales, arguments.down_scales
    if gate_up_scales is not None and down_scales is not None:
        gate_up, gate_up_scales = _formats.canonical(gate_up, gate_up_scales)
        down, down_scales = _formats.canonical(down, down_scales)
        if up is not None and up_scales is not None:
            up, up_scales = _formats.canonical(up, up_scales)
    return Experts(
        gate_up=gate_up,
        up=up,
        down=down,
        gate_up_bias=arguments.gate_up_bias,
        down_bias=arguments.down_bias,
        interleaved=arguments.interleaved,
        activation=activation,
        gate_up_scales=gate_up_scales,
        up_scales=up_scales,
        down_scales=down_scales,
        gate_up_lora=None if arguments.gate_up_lora_a is None else LoRA(*meta.ADAPTERS["gate_up_lora"](arguments)),
        down_lora=None if arguments.down_lora_a is None else LoRA(*meta.ADAPTERS["down_lora"](arguments)),
        fp8_activations=arguments.fp8_activations,
    )


def _signature(arguments: meta.Arguments, sizes: meta.Sizes) -> Signature:
    rounding = " with FP8 activations" if arguments.fp8_activations and sizes.format == "MXFP4" else ""
    return Signature(arguments.tag, arguments.x.dtype, _FORMATS[sizes.format] + rounding, sizes.intermediate)


def _run(arguments: meta.Arguments) -> tuple[Tensor, Tensor]:
    sizes, x = meta.check(arguments), arguments.x
    entry = _groups.find(arguments.group, x)
    entry.check_sizes("mega_moe", sizes.hidden, sizes.top_k, sizes.experts)
    call = entry.counted_call(arguments.headroom, _signature(arguments, sizes), arguments.serial)
    with entry.turn:
        return entry.backend("mega_moe", x, call, arguments).mega_moe(
            x, arguments.expert_ids, arguments.expert_weights, _experts(arguments), meta.rows_to_save(arguments), call
        )


def _run_backward_into(
    gate_up_sum: Tensor | None, down_sum: Tensor | None, memo: Tensor | None, *rest: Any
) -> Gradients:
    grad, saved, needs, *args = rest
    op, arguments = "mega_moe backward", meta.Arguments(*args)
    sizes, x = meta.check_backward(grad, saved, arguments), arguments.x
    entry = _groups.find_again(arguments.group, x, arguments.serial)
    entry.check_sizes(op, sizes.hidden, sizes.top_k, sizes.experts)
    call = Call(arguments.headroom, _signature(arguments, sizes), memo=memo)
    sums = MatrixSums(gate_up_sum, down_sum)
    with entry.turn:
        if arguments.serial not in (0, entry.serial):
            saved = saved[:0]  # The group has grown, which may change the order in which rows arrive.
        return entry.backend(op, x, call, (grad, saved, *arguments, *sums)).mega_moe_backward(
            grad,
            x,
            arguments.expert_ids,
            arguments.expert_weights,
            _experts(arguments),
            saved,
            Needs(*needs),
            sums,
            call,
        )


def _run_backward(*args: Any) -> Gradients:
    return _run_backward_into(None, None, None, *args)


class _MegaMoE(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, below: _library.Below, arguments: meta.Arguments, *_: Tensor | None) -> tuple[Tensor, Tensor]:
        if arguments.down_scales is not None:
            for matrix, scales in meta.MATRICES.items():
                refuse_gradient("mega_moe", matrix, getattr(arguments, matrix), getattr(arguments, scales))
        *own, _anchor = ctx.needs_input_grad  # For the anchor alone, backward runs for the peers, and recomputes.
        if arguments.saved_rows is None and any(own):
            arguments = _TABLE.changed(arguments, "saved_rows", arguments.expert_ids.numel())
        y, saved = below(arguments)
        ctx.save_for_backward(saved, *_tensors_of(arguments))
        ctx.settings = _settings_of(arguments)
        _library.remember(ctx, arguments, y)
        ctx.mark_non_differentiable(saved)
        ctx.set_materialize_grads(False)  # or backward would fill a second `saved` with zeros
        return y, saved

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        _library.check_backward("mega_moe")
        saved, *tensors = ctx.saved_tensors
        *_call, serial = ctx.call
        fields = dict(zip(_TABLE.tensors + _TABLE.settings, (*tensors, *ctx.settings), strict=True), serial=serial)
        arguments = meta.Arguments(**fields)
        if grad is None:  # the peers still expect this rank
            grad = torch.zeros_like(arguments.x)

        eager = type(grad) in REAL
        nodes = _asked_for(ctx, arguments) if eager else dict.fromkeys(_trained(ctx))  # A trace wants them all.
        wanted = {_GRADIENT_OF[name] for name in nodes}
        needs = [name in wanted for name in meta.GRADIENTS]
        sums = _find_sums(nodes, arguments) if eager else {}
        memo = _memo(ctx, grad, Needs(*needs)) if eager else None
        if sums or memo is not None:
            totals = MatrixSums(**{name: each.total for name, each in sums.items()})
            outputs = mega_moe_backward_into(*totals, memo, grad, saved, needs, *arguments)
        else:
            outputs = mega_moe_backward(grad, saved, needs, *arguments)
        found = dict(zip(meta.GRADIENTS, outputs, strict=True))
        found |= {name: each.total for name, each in sums.items() if not each.in_place}
        gradients = {name: found[_GRADIENT_OF[name]] for name in nodes}
        if arguments.up is not None and found["gate_up"] is not None:
            gradients["gate_up"], gradients["up"] = found["gate_up"].chunk(2, 1)
        return _library.gradients(_TABLE, **gradients)


def _trained(ctx: Any) -> list[str]:
    """The inputs that require grad, whichever pass asks for it."""
    _below, _arguments, *needed = ctx.needs_input_grad
    return list(compress(_TABLE.differentiable, needed))


def _asked_for(ctx: Any, arguments: meta.Arguments) -> dict[str, Any]:
    """The inputs whose gradients this pass wants, each with the node that it goes to."""
    present = [name for name in _TABLE.differentiable if getattr(arguments, name) is not None]
    edges = zip(present, ctx.next_functions, strict=False)  # The anchor's may follow.
    return {name: node for name, (node, _) in edges if node is not None and autograd.fate(node) != "unused"}


def _memo(ctx: Any, grad: Tensor, needs: Needs) -> Tensor | None:
    """`Call.memo`: a new one if this pass leaves the experts' gradients to another, or else the last pass's."""
    memo, _last_grad, mark = vars(ctx).pop("memo", (None, None, None))
    if needs.of_experts:
        return memo if memo is not None and mark == autograd.mark_of(grad) else None
    if not (autograd.keeps_graph() and _OF_EXPERTS.intersection(_trained(ctx))):
        return None
    ctx.memo = grad.new_empty(0), grad, autograd.mark_of(grad)  # While `grad` lives, no other tensor has its address.
    return ctx.memo[0]


def _find_sums(nodes: dict[str, Any], arguments: meta.Arguments) -> dict[str, _sums.Sum]:
    sums: dict[str, _sums.Sum] = {}
    for name in meta.MATRICES:
        gradient, matrix = _GRADIENT_OF[name], getattr(arguments, name)
        if name in nodes and gradient not in sums and matrix.dim() == 3:
            halves = 2 if gradient == "gate_up" and arguments.up is not None else 1
            if found := _sums.find(nodes[name], getattr(arguments, gradient), halves * matrix.shape[1]):
                sums[gradient] = found
    return sums


mega_moe = _library.define(meta.SCHEMA, _run, meta.fake, _TABLE, _MegaMoE)
mega_moe_backward = _library.define(meta.BACKWARD_SCHEMA, _run_backward, meta.fake_backward)
# An ordered op cannot change its arguments, and only an eager backward calls this one.
mega_moe_backward_into = _library.define(meta.SUMS_SCHEMA, _run_backward_into, meta.fake_backward_into, ordered=False)
