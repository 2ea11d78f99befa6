"""The forward of a Hugging Face experts module: `mega_moe` where it has the activation, and grouped GEMMs elsewhere."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torch_ep._api import combine, dispatch, mega_moe
from torch_ep._compat.transformers import grouped_linear
from torch_ep._lora import LoRA
from torch_ep._quantized import Quantized, dequantize
from torch_ep.integrations.transformers import _activations, _layout
from torch_ep.meta._checks import MAX_LORA_RANK
from torch_ep.training._share import ALONE, Share

_ROW_ALIGNMENT = 8  # grouped_mm's weight gradient wants each expert's rows to fill a multiple of 16 bytes


class _Projection(NamedTuple):
    """Of this rank's experts."""

    matrix: Any  # [experts, out, in]: a Tensor or a Quantized
    bias: Tensor | None
    adapter: LoRA | None


def attach(module: Any, share: Share, saved_rows: int | None, headroom: int) -> None:
    """From now on `module` holds only this rank's experts."""
    module._share, module.headroom = share, headroom
    module.saved_rows = getattr(module, "saved_rows", None) if saved_rows is None else saved_rows
    _activations.inspect(module)


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    share: Share = getattr(module, "_share", ALONE)
    found = _activations.finding(module)
    if adapters := getattr(module, "_adapters", {}):  # PEFT's, for this call, by the name of their parameter
        module._adapters = {}
    up, down = (
        _projection(module, name, share, hidden_states.dtype, adapters) for name in _layout.matrix_names(module)
    )
    options: dict[str, Any] = {"headroom": getattr(module, "headroom", 2), "tag": share.tag}

    def fused(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        assert found.activation is not None
        return mega_moe(
            x,
            ids,
            weights,
            up.matrix,
            down.matrix,
            share.group,
            activation=found.activation,
            interleaved=found.interleaved,
            gate_up_bias=up.bias,
            down_bias=down.bias,
            gate_up_lora=up.adapter,
            down_lora=down.adapter,
            saved_rows=getattr(module, "saved_rows", None),
            **options,
        )

    def sorted_here(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        experts, order = ids.clamp(min=0).flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(module.num_experts, device=x.device), right=True)
        rows = _own_code(module, share, x[order // ids.shape[1]], ends.int(), up, down)
        return (rows[order.argsort()].unflatten(0, ids.shape) * weights.masked_fill(ids < 0, 0)[..., None]).sum(1)

    def dispatched(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        assert share.group is not None
        routed = dispatch(x, ids, weights, share.group, align=_ROW_ALIGNMENT, **options)
        # A rank may receive nothing. Zero rows for the last expert spare grouped_mm an empty input.
        rows = nn.functional.pad(routed.rows, (0, 0, 0, _ROW_ALIGNMENT))
        ends = torch.cat([routed.offsets[:-1], routed.offsets[-1:] + _ROW_ALIGNMENT])
        rows = _own_code(module, share, rows, ends, up, down)[:-_ROW_ALIGNMENT].to(routed.rows.dtype)
        return combine(rows, routed.handle, share.group, weights=routed.weights, **options)

    # Like Hugging Face's own implementations, take any input dtype and give it back.
    x = hidden_states
    if not isinstance(down.matrix, Quantized) and not torch.is_autocast_enabled(x.device.type):
        x = x.to(down.matrix.dtype)
    weights = top_k_weights if top_k_weights.dtype == x.dtype else top_k_weights.float()
    fuses = found.activation is not None and _fuses(up.adapter) and _fuses(down.adapter)
    path = fused if fuses else sorted_here if share.group is None else dispatched
    return share.run(path, x, top_k_index, weights).to(hidden_states.dtype)


def _projection(
    module: Any, name: str, share: Share, token_dtype: torch.dtype, adapters: dict[str, LoRA]
) -> _Projection:
    bias = share.local(getattr(module, f"{name}_bias")) if module.has_bias else None
    transposed = _layout.is_transposed(module)
    if suffixes := _layout.quantised_suffixes(module):
        matrix, dtype = Quantized(*(share.local(getattr(module, name + suffix)) for suffix in suffixes)), token_dtype
        bias = None if bias is None else bias.to(dtype)
    else:
        matrix = share.local(getattr(module, name), transposed)
        dtype = matrix.dtype
    if bias is not None and (on_bias := adapters.get(f"{name}_bias")):  # PEFT takes it for one matrix.
        bias = bias + share.cut(on_bias.scale * (on_bias.b @ on_bias.a)[0]).to(bias.dtype)
    if adapter := adapters.get(name):
        a, b = (share.cut(each).to(dtype if each.dtype == dtype else torch.float32) for each in adapter[:2])
        adapter = LoRA(b.mT, a.mT, adapter.scale) if transposed else LoRA(a, b, adapter.scale)
    return _Projection(matrix, bias, adapter)


def _fuses(adapter: LoRA | None) -> bool:
    if adapter is None or adapter.a.shape[1] <= MAX_LORA_RANK:
        return True
    if not torch.compiler.is_compiling():
        _layout.announce(
            "torch_ep runs experts on grouped GEMMs, which is slower than its fused kernel, where the ranks of a "
            f"matrix's active adapters add up to more than {MAX_LORA_RANK}"
        )
    return False


def _own_code(module: Any, share: Share, rows: Tensor, ends: Tensor, up: _Projection, down: _Projection) -> Tensor:
    """The module's own activation and norm around grouped GEMMs. `ends` says where each expert's rows end."""
    experts = torch.searchsorted(ends, torch.arange(rows.shape[0], device=rows.device), right=True)

    def project(rows: Tensor, projection: _Projection) -> Tensor:
        matrix, bias, adapter = projection
        out = grouped_linear(rows, dequantize(matrix, rows.dtype) if isinstance(matrix, Quantized) else matrix, ends)
        if adapter is not None:
            padding = -adapter.a.shape[1] % _ROW_ALIGNMENT
            a, b = nn.functional.pad(adapter.a, (0, 0, 0, padding)), nn.functional.pad(adapter.b, (0, padding))
            low = adapter.scale * grouped_linear(rows, a.to(rows.dtype).contiguous(), ends)
            out = out + grouped_linear(low, b.to(rows.dtype).contiguous(), ends)
        return out if bias is None else out + bias[experts]

    rows = project(rows, up)
    rows = project(module._apply_gate(rows) if module.has_gate else module.act_fn(rows), down)
    if not getattr(module, "has_post_expert_norm", False):
        return rows
    if share.group is None or module._is_expert_parallel:  # transformers' own plan has a rule for the norm.
        return module._apply_post_expert_norm(rows, experts)
    # `parallelize` leaves the norm whole, as a dense parameter, which must see the gradient at the dense layers' scale.
    if share.slices is not None:
        raise ValueError(
            f'{type(module).__name__} has a norm whose gradient parallelize cannot sum over "tp"; load the model with '
            'DistributedConfig(tp_size=..., ep_implementation="torch_ep")'
        )
    return share.enter(module._apply_post_expert_norm(share.leave(rows), experts + share.group.local_experts.start))
