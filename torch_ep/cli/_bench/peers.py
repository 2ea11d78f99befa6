"""Other libraries' kernels, called as sonic-moe 0.1.2, sgl-deep-gemm 0.1.5 and humming-kernels 0.1.21 define them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ep import Quantized, quantize


def sonic_moe(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The whole layer, with its backward."""
    from sonicmoe import moe_general_routing_inputs
    from sonicmoe.enums import ActivationType

    y, _ = moe_general_routing_inputs(
        x=x,
        router_scores=weights.flatten(),
        token_indices=torch.arange(ids.numel(), device=x.device, dtype=torch.int32) // ids.shape[1],
        expert_indices=ids.flatten().int(),
        w1=gate_up.permute(1, 2, 0),
        b1=None,
        w2=down.permute(1, 2, 0),
        b2=None,
        E=len(down),
        stream_id=torch.cuda.current_stream().cuda_stream if x.is_cuda else 0,
        activation_type=ActivationType.SWIGLU,
        is_inference_mode_enabled=not x.requires_grad,
        concat_layout=True,
    )
    return y


class Gemms(NamedTuple):
    """A library that has grouped GEMMs and no layer. What lies around them is done once beforehand, and not timed."""

    run: Callable[[], object]  # the two GEMMs
    y: Tensor  # the layer's output, by way of them


class DeepGemm:
    def __init__(self, gate_up: Quantized, down: Quantized) -> None:
        self._gate_up, self._down = gate_up, down

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Gemms:
        import deep_gemm

        block = deep_gemm.get_mk_alignment_for_contiguous_layout()
        slots, experts = padded_rows(ids, block)
        real = slots < ids.numel()
        expert_of_row = experts.repeat_interleave(block).where(real, -1)

        def gemm(rows: Tensor, matrices: Quantized) -> tuple[Callable[[], object], Tensor]:
            data, scales = quantize(rows, "fp8")
            out = rows.new_zeros(len(rows), matrices.data.shape[1])
            operands = (data, scales.T.contiguous().T), tuple(matrices)  # It would transpose the scales on each call.
            run = partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, *operands, out, expert_of_row)
            run()
            return run, out

        first, hidden = gemm(x[slots.where(real, 0) // ids.shape[1]], self._gate_up)
        second, out = gemm(_swiglu(hidden), self._down)
        return Gemms(lambda: (first(), second()), _weighted_sum(out[real][slots[real].argsort()], weights))


class Humming:
    def __init__(self, gate_up: Quantized, down: Quantized) -> None:
        self._gate_up, self._down = self._repacked(gate_up), self._repacked(down)

    @staticmethod
    def _repacked(matrices: Quantized) -> Any:
        from humming.layer import HummingLayer

        data, scales = (part.view(torch.uint8) for part in matrices)
        with data.device:
            layer = HummingLayer(
                shape_n=data.shape[1],
                shape_k=2 * data.shape[2],
                weight_config={"quant_method": "mxfp4"},
                num_experts=len(data),
                torch_dtype=torch.bfloat16,
            )
        layer.load_from_tensors({"weight": data, "weight_scale": scales})
        layer.transform()
        return layer

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Gemms:
        from humming.tune import get_heuristics_config

        def gemm(layer: Any, rows: Tensor) -> Callable[[], Tensor]:
            """Gives one row per slot, from one row per token or per slot."""
            tuning = get_heuristics_config(layer.humming_config, shape_m=ids.numel(), gemm_type="indexed")
            slots, experts = padded_rows(ids, tuning["block_shape"][0])
            return partial(
                layer,
                rows,
                sorted_ids=slots,
                expert_ids=experts,
                num_tokens_padded=slots.new_tensor(len(slots)),
                top_k=ids.numel() // len(rows),
                compute_config={"gemm_type": "indexed"},
                tuning_config=tuning,
            )

        first = gemm(self._gate_up, x)
        second = gemm(self._down, _swiglu(first()))
        return Gemms(lambda: (first(), second()), _weighted_sum(second(), weights))


GEMMS: dict[str, tuple[str, Callable[..., Callable[..., Gemms]]]] = {
    "fp8": ("DeepGEMM", DeepGemm),
    "mxfp4": ("Humming", Humming),
}


def padded_rows(ids: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """The slots in order of expert, padded to whole blocks with `ids.numel()`, and the expert of each block."""
    experts, slots = ids.flatten().sort(stable=True)
    counts = experts.bincount()
    padding = -counts % block
    rows = torch.full((len(slots) + int(padding.sum()),), len(slots), device=ids.device)
    rows[torch.arange(len(slots), device=ids.device) + (padding.cumsum(0) - padding)[experts]] = slots
    return rows.int(), torch.repeat_interleave((counts + padding) // block).int()


def _swiglu(rows: Tensor) -> Tensor:
    gate, up = rows.float().chunk(2, dim=1)
    return (torch.nn.functional.silu(gate) * up).to(rows.dtype)


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    return (rows.view(*weights.shape, -1) * weights[..., None]).sum(1).to(rows.dtype)
