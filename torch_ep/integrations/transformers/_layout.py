"""What a Hugging Face experts module holds: which tensors, how they lie, and whether torch_ep can compute with them."""

import functools
import itertools
import warnings
from typing import Any

import torch
from torch import nn

from torch_ep.meta._checks import FLOATS
from torch_ep.training._kinds import Sizes

NAME = "torch_ep"
_BYTES = (torch.float8_e4m3fn, torch.int8, torch.uint8)
# What follows a matrix's name in the names of its data and its scales: in FP8 checkpoints, and in gpt-oss's MXFP4.
_QUANTISED_SUFFIXES = (("", "_scale_inv"), ("_blocks", "_scales"))


@functools.cache
def announce(slow_path: str) -> None:
    """Warns once per process, however many layers take the path."""
    warnings.warn(slow_path, stacklevel=2)


def is_requested(config: Any) -> bool:
    plan = getattr(config, "distributed_config", None)
    return NAME in (config._experts_implementation, getattr(plan, "ep_implementation", None))


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def quantised_suffixes(module: nn.Module) -> tuple[str, str] | None:
    for suffixes in _QUANTISED_SUFFIXES:
        if hasattr(module, "down_proj" + suffixes[1]):
            return suffixes
    return None


def is_transposed(module: nn.Module) -> bool:
    """Whether the matrices are [experts, in, out]. Llama 4's are, and must not say so: PEFT would see it."""
    return getattr(module, "is_transposed", True)


def parameters(module: Any) -> list[str]:
    """The names of the tensors whose first dimension is the expert."""
    suffixes = (*(quantised_suffixes(module) or ("",)), *(("_bias",) if module.has_bias else ()))
    return [matrix + suffix for matrix in matrix_names(module) for suffix in suffixes]


def sizes(module: Any, name: str) -> Sizes:
    """Raises if torch_ep cannot compute `module`."""
    if not hasattr(module, "has_gate"):
        raise ValueError(f"{name} ({type(module).__name__}) does not support experts_implementation")
    _check_tensors(module, name)
    suffixes = quantised_suffixes(module)
    down = getattr(module, "down_proj" + (suffixes[0] if suffixes else ""))
    experts, rows, columns = down.shape[0], down.shape[1], down.shape[2:].numel()
    if suffixes and down.dtype in (torch.int8, torch.uint8):
        columns *= 2  # FP4 values come two to a byte.
    return Sizes(experts, columns, rows) if is_transposed(module) else Sizes(experts, rows, columns)


def _check_tensors(module: Any, name: str) -> None:
    expected = parameters(module)
    own = dict(itertools.chain(module.named_parameters(), module.named_buffers()))
    # For the length of a call, PEFT moves a parameter into a child module and computes the attribute from it.
    own = {key.removeprefix("parametrizations.").removesuffix(".original"): tensor for key, tensor in own.items()}
    if getattr(module, "has_post_expert_norm", False):
        own = {key: tensor for key, tensor in own.items() if "." not in key}
    down = own.get("down_proj", own.get("down_proj_blocks"))
    if (
        set(own) != set(expected)
        or down is None
        or down.dtype not in (_BYTES if quantised_suffixes(module) else FLOATS)
    ):
        seen = ", ".join(f"{key} ({tensor.dtype})" for key, tensor in own.items())
        raise ValueError(
            f"{name} holds {seen}, but torch_ep needs exactly {', '.join(expected)}, as floats, or as FP8 or MXFP4 "
            "with their scales; load the model dequantised, or use another experts_implementation"
        )
