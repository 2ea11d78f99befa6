"""Float32 gradients for 16-bit matrices, whose parameter has `grad_dtype = torch.float32` or is cast from float32.

Where nothing could tell the difference, backward adds straight into `.grad`, and gives autograd nothing to add.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ep._compat import autograd
from torch_ep.meta._mega_moe import gradient_strides

_HALVES = torch.bfloat16, torch.float16


class Sum(NamedTuple):
    total: Tensor
    in_place: bool  # whether it reaches the parameter by itself, or is to be returned


def _wants_float32(leaf: Tensor, dtype: torch.dtype) -> bool:
    wanted = leaf.grad_dtype  # type: ignore[attr-defined]
    if wanted is None and leaf.grad is not None:  # From torch 2.16, FSDP allows any dtype once there is a sum.
        wanted = leaf.grad.dtype
    return dtype in _HALVES and wanted == torch.float32


def _local(tensor: Any, transposed: bool) -> Tensor:
    local = tensor.to_local() if hasattr(tensor, "placements") else tensor
    # [L, 2, I, H], and not MXFP4's blocks. Always a view, since backward adds to a gradient through it.
    if local.dim() == 4 and local.itemsize > 1:
        local = local.view(local.shape[0], -1, local.shape[-1])
    return local.mT if transposed else local


def local_matrix(parameter: Tensor, transposed: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    """This rank's part of a parameter, which may be a DTensor, as `dtype`. `find` still sees the parameter."""
    dtype = dtype or parameter.dtype
    if torch.compiler.is_compiling() or not (parameter.is_leaf and _wants_float32(parameter, dtype)):
        return _local(parameter, transposed).to(dtype)
    return _LocalMatrix.apply(parameter, transposed, dtype)


class _LocalMatrix(torch.autograd.Function):
    """Autograd would round a gradient on its way here, so `find` leaves it in `sums`, under the pass's number."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, transposed: bool, dtype: torch.dtype) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.local_matrix_of, ctx.transposed, ctx.sums = parameter, transposed, {}
        return _local(parameter, transposed).to(dtype).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        whole = ctx.local_matrix_of
        if (total := ctx.sums.pop(autograd.current_pass(), None)) is not None:
            grad = total if grad is None else total.add_(grad)
        if grad is None:
            return None, None, None
        grad = (grad.mT if ctx.transposed else grad).float()
        if whole.dim() == 4:
            grad = grad.unflatten(1, (whole.shape[1], -1))
        if hasattr(whole, "placements"):
            grad = grad.contiguous()
            grad = whole.from_local(grad, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride())
        return grad, None, None


def find(node: Any, matrix: Tensor, rows: int) -> Sum | None:
    """Where to add the gradient of `matrix`, [L, rows, columns], which goes to `node`. None leaves it to autograd."""
    through_view = hasattr(node, "local_matrix_of")
    accumulator = node.next_functions[0][0] if through_view else node
    leaf = getattr(accumulator, "variable", None)
    if leaf is None or not _wants_float32(leaf, matrix.dtype):
        return None
    experts, _, columns = matrix.shape
    shape, strides = (experts, rows, columns), gradient_strides(matrix, rows, columns)
    asked = leaf.dtype in _HALVES  # If not, a step of one micro-batch must not pay for zeroing and reading a sum.
    if not asked and leaf.grad is None:
        return None
    if shape == matrix.shape and autograd.fate(accumulator) == "flows" and not autograd.has_hooks(leaf, accumulator):
        if leaf.grad is None:
            leaf.grad = torch.zeros_like(leaf, dtype=torch.float32)
        total = _local(leaf.grad, through_view and node.transposed)
        if total.stride() == strides and total.data_ptr() % 16 == 0:
            torch.autograd.graph.increment_version(leaf.grad)
            return Sum(total, True)
    if not asked or (through_view and shape != matrix.shape):
        return None
    total = matrix.new_empty_strided(shape, strides, dtype=torch.float32).zero_()
    return Sum(node.sums.setdefault(autograd.current_pass(), total) if through_view else total, through_view)
