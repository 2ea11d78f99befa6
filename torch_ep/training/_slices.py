"""Tensor parallelism. Its ranks have the same tokens, so each sends one slice of them to the experts."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torch_ep._compat import autograd, tracing
from torch_ep._compat import mesh as compat

_DIFFERENT_IDS = (
    'the ranks along "tp" passed different expert ids; give them the same batch and the same router, '
    "and with sequence parallelism pass the tokens as a DTensor, or gather them first"
)
_SAMPLED = 64  # tokens of a call, at most
_NEAR_TIES = 3  # tokens that rounding may route apart even in a small call


class Report(NamedTuple):
    first_rank: int  # of those that share a batch
    sample: tuple[int, ...]  # a number for each sampled token's ids, then zeros


class Slices:
    """The ranks of one "tp" dimension. All slices are equally long, and the padding is routed nowhere.

    The slices of different batches would join to a wrong result, so the ranks compare the ids of their last call
    whenever the guard waits for the device, and with `verify` also in the first eager call. Only the first comparison
    is exact. Ranks whose kernels round differently will turn a near tie some day, and that does no harm.
    """

    def __init__(self, mesh: DeviceMesh, *, verify: bool) -> None:
        self.ranks, self.rank, self.group_name = mesh.size(), mesh.get_local_rank(), mesh.get_group().group_name
        self._first_rank, self._verify, self._compared = int(mesh.mesh.min()), verify, False
        self._eager_ids: Tensor | None = None  # sampled only when they are compared, so a call launches nothing
        with torch.inference_mode(False):
            self._traced_sample = torch.zeros(_SAMPLED, dtype=torch.int64, device=mesh.device_type)
        tracing.mark_static_address(self._traced_sample)

    def run(self, experts: Callable[[Tensor, Tensor, Tensor], Tensor], x: Any, ids: Any, weights: Any) -> Tensor:
        """A DTensor `x` gives one that is placed alike."""
        if not hasattr(x, "device_mesh"):
            return self._run_whole(experts, x, _whole(ids), _whole(weights))
        from torch.distributed.tensor import DTensor, Replicate

        y = self._run_whole(experts, _whole(x), _whole(ids), _whole(weights))
        placements = [Replicate() if placement.is_partial() else placement for placement in x.placements]
        return DTensor.from_local(y, x.device_mesh, run_check=False).redistribute(placements=placements)

    def sum_gradient(self, tensor: Tensor) -> Tensor:
        return _SumGradient.apply(tensor, self.group_name)

    def report(self) -> Report:
        """For `compare`. It waits for the device."""
        sample = self._traced_sample if self._eager_ids is None else _sample(self._eager_ids)
        return Report(self._first_rank, tuple(sample.tolist()))

    def compare(self, reports: Iterable[Report | None]) -> ValueError | None:
        """`reports` has those of the whole mesh, so every rank comes to the same verdict."""
        self.forget()
        firsts: dict[int, tuple[int, ...]] = {}
        for first_rank, sample in filter(None, reports):
            pairs = [pair for pair in zip(firsts.setdefault(first_rank, sample), sample, strict=True) if any(pair)]
            if sum(a != b for a, b in pairs) > (max(len(pairs) // 3, _NEAR_TIES) if self._compared else 0):
                return ValueError(_DIFFERENT_IDS)
        self._compared |= any(map(any, firsts.values()))
        return None

    def forget(self) -> None:
        self._eager_ids = None
        self._traced_sample.zero_()

    def _run_whole(self, experts: Callable[..., Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self._note(ids)
        shape, x, ids, weights = x.shape, x.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)
        place = self.rank, self.ranks, self.group_name
        own_ids = _own(ids + 1, self.rank, self.ranks) - 1  # pads with -1
        y = experts(_Take.apply(x, *place), own_ids, _Take.apply(weights, *place))
        return _Join.apply(y, x.shape[0], *place).reshape(shape)

    def _note(self, ids: Tensor) -> None:
        if torch.compiler.is_compiling():  # A graph that read `_compared` would be compiled again for it.
            if not tracing.is_exporting():
                self._traced_sample.copy_(_sample(ids))
        elif not ids.is_meta and not autograd.in_backward():
            self._eager_ids = ids
            if self._verify and not self._compared:
                samples = compat.all_gather(_sample(ids), self.ranks, self.group_name).view(self.ranks, -1)
                if error := self.compare(Report(0, tuple(each)) for each in samples.tolist()):
                    raise error
                self._compared = True


def _sample(ids: Tensor) -> Tensor:
    """Evenly spread over the tokens. A token's number is positive, whatever the order of its ids."""
    numbers = (ids.long() + 2).square().sum(-1).flatten()
    places = torch.arange(_SAMPLED, device=ids.device) * ((numbers.shape[0] + _SAMPLED - 1) // _SAMPLED)
    return torch.nn.functional.pad(numbers, (0, _SAMPLED)).index_select(0, places)


def _whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


def _own(tensor: Tensor, rank: int, ranks: int) -> Tensor:
    """This rank takes every `ranks`-th row, since a batch's padding, and so its skew, lies at one end."""
    rows = (tensor.shape[0] + ranks - 1) // ranks
    padded = torch.nn.functional.pad(tensor, (0, 0, 0, ranks))
    return padded.index_select(0, torch.arange(rows, device=tensor.device) * ranks + rank)


def _joined(own: Tensor, rows: int, ranks: int, group_name: str) -> Tensor:
    row = torch.arange(rows, device=own.device)
    return compat.all_gather(own, ranks, group_name).index_select(0, row % ranks * own.shape[0] + row // ranks)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, rank: int, ranks: int, group_name: str) -> Tensor:
        ctx.rows, ctx.ranks, ctx.group_name = whole.shape[0], ranks, group_name
        return _own(whole, rank, ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _joined(grad, ctx.rows, ctx.ranks, ctx.group_name), None, None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, rows: int, rank: int, ranks: int, group_name: str) -> Tensor:
        ctx.rank, ctx.ranks = rank, ranks
        return _joined(own, rows, ranks, group_name)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _own(grad, ctx.rank, ctx.ranks), None, None, None, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group_name: str) -> Tensor:
        ctx.group_name = group_name
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return compat.all_reduce(grad, ctx.group_name), None
