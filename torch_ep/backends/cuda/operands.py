"""From a call's tensors to what a plan takes. Every address that reaches a kernel has passed through here."""

import operator
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ep.backends._contract import Experts
from torch_ep.backends.cuda.config import Variant
from torch_ep.backends.cuda.plans.experts import Adapter, Factor, Layer, stack
from torch_ep.meta._checks import bytes_needed

_TENSORS = ("gate_up", "up", "down", "gate_up_bias", "down_bias", "gate_up_scales", "up_scales", "down_scales")
_tensors_of = operator.attrgetter(*_TENSORS)
_ADAPTERS = ("gate_up_lora", "down_lora")
_MOST_STRIDE = 2**31  # elements between rows, which kernels count in 32 bits
_MATRIX_BITS = {torch.float8_e4m3fn: 8, torch.uint8: 4}


def stored(name: str, tensor: Tensor) -> Tensor:
    """The tensor, if it still has its memory. Any kernel that read it otherwise would lose the CUDA context."""
    size = tensor.untyped_storage().nbytes()
    if size < tensor.nbytes and size < (needed := bytes_needed(tensor)):  # An expanded tensor needs less.
        raise ValueError(
            f"{name} needs {needed} bytes, but its storage holds {size}: it was freed, as FSDP frees a parameter "
            "outside its module's forward and backward; call the module, or unshard it first"
        )
    return tensor


def as_scalars(name: str, tensor: Tensor) -> Tensor:
    """For a table that kernels read one element at a time."""
    return stored(name, tensor).contiguous()


def as_rows(name: str, tensor: Tensor) -> Tensor:
    """The matrix itself if the copy engine can read its rows, else a copy."""
    stride, step = stored(name, tensor).stride()
    if step == 1 and stride % 8 == 0 and stride < _MOST_STRIDE and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_dense(name: str, tensor: Tensor) -> Tensor:
    """The tensor itself if it is contiguous and aligned, else a copy."""
    if stored(name, tensor).is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def describe(experts: Experts, addresses: dict[str, int]) -> Hashable:
    """All that `operands_of` depends on besides the dtype. Adds the tensors' own to `addresses`."""
    down = experts.down
    form: list[Hashable] = [down.shape, down.dtype, experts.activation, experts.interleaved, experts.fp8_activations]
    for name in _TENSORS:
        if (tensor := getattr(experts, name)) is not None:
            address = addresses[name] = stored(name, tensor).data_ptr()
            form += name, tensor.stride(), address % 16
    if experts.gate_up_lora or experts.down_lora:
        form.append(_adapters_of(experts))
        addresses |= {name: stored(name, tensor).data_ptr() for name, tensor in factors_of(experts).items()}
    return tuple(form)


def factors_of(experts: Experts) -> dict[str, Tensor]:
    """The adapters' tensors, by the names of their gradients."""
    loras = {name: getattr(experts, name) for name in _ADAPTERS}
    return {f"{name}_{part}": getattr(lora, part) for name, lora in loras.items() if lora for part in "ab"}


def _adapters_of(experts: Experts) -> tuple[Adapter | None, Adapter | None]:
    def factor(name: str, by_feature: Tensor) -> Factor:
        return Factor(name, by_feature.dtype == torch.float32, by_feature.shape[1], *by_feature.stride())

    def adapter(name: str) -> Adapter | None:
        if (lora := getattr(experts, name)) is None:
            return None
        return Adapter(factor(f"{name}_a", lora.a.mT), factor(f"{name}_b", lora.b), lora.a.shape[1], lora.scale)

    return adapter(_ADAPTERS[0]), adapter(_ADAPTERS[1])


class Operands(NamedTuple):
    layer: Layer
    to_copy: dict[str, bool]  # the tensors that kernels cannot read in place, and whether to copy the transpose
    row_widths: tuple[int, int]  # of a token, and of its pre-activations

    def copy(self, experts: Experts, addresses: dict[str, int]) -> list[Tensor]:
        """Points `addresses` at copies, which the caller holds until its kernels are queued."""
        copies = []
        for name, transposed in self.to_copy.items():
            tensor = getattr(experts, name)
            copies.append((tensor.mT if transposed else tensor).clone(memory_format=torch.contiguous_format))
            addresses[name] = copies[-1].data_ptr()
        return copies


def operands_of(experts: Experts, dtype: torch.dtype) -> Operands:
    bits = _MATRIX_BITS.get(experts.down.dtype, 16)
    count, hidden, width = experts.down.shape
    variant = Variant(
        hidden=hidden,
        intermediate=width * (2 if bits == 4 else 1),
        dtype=dtype,
        matrix_bits=bits,
        fp8_activations=bits == 4 and experts.fp8_activations,
        activation=experts.activation.name,
        interleaved=experts.interleaved,
        gate_up_transposed=bits == 16 and experts.gate_up.stride(1) == 1,
        down_transposed=bits == 16 and experts.down.stride(1) == 1,
        adapted=experts.adapted,
    )
    transposes = {
        "gate_up": variant.gate_up_transposed,
        "up": variant.gate_up_transposed,
        "down": variant.down_transposed,
    }
    # Where all lines of exponents could begin on a word, the kernels count on it.
    scale_alignment = 4 if bits == 4 and (hidden | variant.intermediate) % 128 == 0 else 1
    stacks, to_copy = [], {}
    for name, tensor in zip(_TENSORS, _tensors_of(experts), strict=True):
        if tensor is None:
            continue
        transposed, is_bias = transposes.get(name, False), tensor.dim() == 2
        tensor = tensor[:, None] if is_bias else tensor.mT if transposed else tensor
        (_, lines, width), step = tensor.shape, tensor.stride(2)
        width, expert_stride, line_stride = (n * tensor.itemsize for n in (width, tensor.stride(0), tensor.stride(1)))
        line_stride = width if lines == 1 else line_stride
        expert_stride = lines * line_stride if count == 1 else expert_stride
        alignment = scale_alignment if name.endswith("_scales") else 16
        misaligned = (tensor.data_ptr() | line_stride | expert_stride) % alignment
        if step != 1 or misaligned or not (line_stride and expert_stride) or (is_bias and expert_stride != width):
            to_copy[name], line_stride, expert_stride = transposed, width, lines * width
        stacks.append(stack(name, width, lines, line_stride, expert_stride))
    layer = Layer(variant, count, experts.activation, tuple(stacks), _adapters_of(experts))
    return Operands(layer, to_copy, (hidden, variant.pre_activations))


def check_sum(name: str, total: Tensor, transposed: bool) -> None:
    """A kernel adds to it in place."""
    dense = (stored(f"the gradient of {name}", total).mT if transposed else total).is_contiguous()
    if total.dtype != torch.float32 or not dense:
        raise ValueError(
            f"the gradient of {name} must be float32 and laid out like {name}, got {total.dtype} with strides "
            f"{total.stride()}"
        )
