"""A job's expert group, from the moment that torchtitan has built the model until it closes the trainer."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchtitan.config import Configurable
from torchtitan.distributed import ParallelismContext, cuda_graph
from torchtitan.models.common.moe import RoutedExperts

from torch_ep._group import ExpertGroup
from torch_ep.integrations.torchtitan._checks import CALL_LAST, guards
from torch_ep.integrations.torchtitan._experts import FusedExperts
from torch_ep.training._guard import Guard


class Runtime(Configurable):
    """Takes the place that torchtitan keeps for the runtime of its own fused back end."""

    @dataclass(kw_only=True, slots=True)
    class Config(Configurable.Config):
        headroom: int
        spare_experts: int
        ranks_per_domain: int | None
        backend: str
        timeout: float
        cuda_graphs: bool

    def __init__(
        self,
        config: Config,
        *,
        model_parts: list[nn.Module],
        parallelism_context: ParallelismContext,
        device: torch.device,
        num_tokens_per_microbatch_per_dp_rank: int,
        pp_schedule: Any,
    ) -> None:
        context, layers = parallelism_context, _find_layers(model_parts)
        if model_parts[0] not in guards:
            raise ValueError(f"optim was replaced after with_torch_ep; {CALL_LAST}")
        if dist.get_backend() == "fake":
            raise ValueError("torch_ep's ranks must meet; set comm.backend to 'default', or leave with_torch_ep out")

        # A pipeline stage without experts needs a group only to hear of faults.
        sizes = dict(num_experts=context.ep, top_k=1, hidden=8, max_tokens=1, intermediate=8)
        if layers:
            first = next(iter(layers.values()))
            sizes = dict(
                num_experts=first.w2.group_size,
                top_k=first.top_k,
                hidden=first.w2.out_features,
                # Routed tokens are split over "tp" with or without sequence parallelism.
                max_tokens=-(-num_tokens_per_microbatch_per_dp_rank // (context.cp * context.tp)),
                intermediate=max(layer.w2.in_features for layer in layers.values()),
            )
        self.group = ExpertGroup(
            context.get_optional_mesh("ep", include_singleton_axes=True).get_group(),
            **sizes,  # type: ignore[arg-type]
            spare_experts=config.spare_experts,
            device=device,
            ranks_per_domain=config.ranks_per_domain,
            backend=config.backend if layers else "collective",
            timeout=config.timeout,
            on_fault="defer",
        )
        if layers and config.cuda_graphs and cuda_graph.cuda_graphs_supported() and not self.group._entry().kernels:
            self.close()
            raise ValueError(
                "torch_ep runs on its collective back end here, which a CUDA graph cannot capture; set "
                "training.disable_cuda_graphs = True"
            )
        for name, layer in layers.items():
            layer.attach(self.group, name, config.headroom)
        guards[model_parts[0]] = Guard(self.group, context.world_mesh, slices=None)

    def close(self) -> None:
        self.group.close()


def _find_layers(model_parts: list[nn.Module]) -> dict[str, FusedExperts]:
    """By name. A pipeline's stages keep the names that their layers have in the whole model."""
    named = (each for part in model_parts for each in part.named_modules())
    layers = {name: module for name, module in named if isinstance(module, RoutedExperts)}
    for name, layer in layers.items():
        if not isinstance(layer, FusedExperts):
            raise ValueError(f"{name} was replaced after with_torch_ep; {CALL_LAST}")
    return layers
