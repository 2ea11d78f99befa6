"""A model whose experts are spread over ranks, whether transformers or `parallelize` spread them."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from torch_ep._group import ExpertGroup
from torch_ep.integrations._kind import is_experts
from torch_ep.integrations.transformers._layout import NAME
from torch_ep.training import _growth
from torch_ep.training._guard import Guard

_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "decoder_input_ids", "decoder_inputs_embeds")


@dataclass(frozen=True)
class Spread:
    """The ranks that a model runs on. Each `PreTrainedModel` in it holds this as `_spread`."""

    group: ExpertGroup
    mesh: DeviceMesh  # all of them
    fsdp: bool
    wrapper: FSDPModule | None  # FSDP's root, if that is no `PreTrainedModel`: a `PeftModel`, say

    def __deepcopy__(self, memo: dict[int, Any]) -> "Spread":
        return self

    @property
    def sharing_batch(self) -> list[int]:
        """The ranks that get the same inputs as this one, under tensor parallelism."""
        return self.mesh["tp"].mesh.tolist() if "tp" in (self.mesh.mesh_dim_names or ()) else [dist.get_rank()]

    @property
    def has_own_batches(self) -> bool:
        """Whether some ranks get other inputs than this one."""
        return len(self.sharing_batch) < self.mesh.size()

    @property
    def guard(self) -> Guard:
        assert isinstance(self.group._guard, Guard)
        return self.group._guard

    def gather(self, value: Any, point: str) -> dict[int, Any]:
        """Collective, on the hosts and under the group's deadline. Each rank's `value`. `point` names the call."""
        return dict(zip(self.guard.ranks, self.guard._gather(value, point), strict=True))


def spread_of(model: nn.Module) -> Spread | None:
    return next((vars(module)["_spread"] for module in model.modules() if "_spread" in vars(module)), None)


def pretrained_models(model: nn.Module) -> list[Any]:
    """Outer ones come first."""
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def reshard(model: nn.Module, *, with_wrapper: bool = True) -> None:
    """After a forward without a backward, FSDP leaves gathered copies in the place of some parameters."""
    spread = spread_of(model) if with_wrapper else None
    for module in *model.modules(), spread and spread.wrapper:
        if isinstance(module, FSDPModule):
            module.reshard()


def switch(model: nn.Module) -> None:
    """Makes `model` use this implementation."""
    owners: list[Any] = [*filter(is_experts, model.modules()), *pretrained_models(model)]
    for owner in owners:
        owner.config._experts_implementation = NAME


def entrances(model: nn.Module) -> dict[nn.Module, _growth.Count]:
    """The innermost models that hold experts. They see the tokens with any image's in place, whoever calls them."""
    holders = [each for each in pretrained_models(model) if any(map(is_experts, each.modules()))]
    inner = [each for each in holders if not any(other in holders for other in pretrained_models(each)[1:])]
    return dict.fromkeys(inner, _count_tokens)


def _count_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    """Not from the attention mask, which covers the cache too."""
    return _growth.count_tokens(args[:1], *map(kwargs.get, _TOKEN_INPUTS)) or _growth.count_tokens(args, kwargs)


def mark(model: nn.Module, group: ExpertGroup, mesh: DeviceMesh) -> Spread:
    """Once `model` is sharded and guarded."""
    root = model if isinstance(model, FSDPModule) else None
    spread = Spread(group, mesh, root is not None, None if isinstance(model, PreTrainedModel) else root)
    for each in pretrained_models(model):
        each._spread = spread
    return spread
