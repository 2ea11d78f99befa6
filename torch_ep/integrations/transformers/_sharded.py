"""`DistributedConfig(ep_implementation="torch_ep")`: transformers loads, shards and saves, and the experts run here."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torch_ep._compat import transformers as compat
from torch_ep._group import ExpertGroup
from torch_ep.integrations._kind import is_experts
from torch_ep.integrations.transformers import _experts, _families, _generation, _layout, _saving, _spread
from torch_ep.integrations.transformers._layout import NAME
from torch_ep.training import _growth
from torch_ep.training._gradients import adopt
from torch_ep.training._guard import guard
from torch_ep.training._kinds import configured_top_k
from torch_ep.training._share import Share
from torch_ep.training._slices import Slices


class Settings(NamedTuple):
    """The arguments of `register`."""

    max_tokens: int | None = None
    headroom: int | None = None
    spare_experts: int = 2
    timeout: float = 300.0


settings = Settings()


def install() -> None:
    from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

    EPImplementationInterface.register(NAME, type("TorchEP", (_Implementation, EPImplementation), {}))
    compat.around_sharding(_shard)


class _Implementation:
    """Stands for the forward of one experts module."""

    def __init__(self, experts: Any, ep_mesh: DeviceMesh, tp_mesh: DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)  # type: ignore[call-arg]
        self.experts = experts
        if suffixes := _layout.quantised_suffixes(experts):
            # FSDP, which comes next, would copy and cast them. It passes over buffers.
            for name in (matrix + suffix for matrix in _layout.matrix_names(experts) for suffix in suffixes):
                split = getattr(experts, name).detach()
                delattr(experts, name)
                experts.register_buffer(name, split)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return _experts.forward(self.experts, hidden_states, top_k_index, top_k_weights)


class _SummingShare(Share):
    """transformers divides the experts' gradients itself, so they leave here as sums over the ranks' batches."""

    def __init__(self, group: ExpertGroup, layer: str, slices: Slices | None) -> None:
        super().__init__(group, layer=layer, slices=slices)
        self._ranks = 1 if slices is None else slices.ranks  # as if the group had one batch


def _shard(stock: Any, model: Any, plan: Any, meshes: Any) -> nn.Module:
    """`stock` applies `plan`, a `DistributedConfig`, to a model that is still on the meta device."""
    if plan is None or not _layout.is_requested(model.config):
        return stock(model, plan, meshes)
    if plan.ep_implementation not in (NAME, "auto"):
        raise ValueError(
            f'experts_implementation="torch_ep" sends the tokens itself, so it needs ep_implementation="torch_ep", '
            f"got {plan.ep_implementation!r}"
        )
    _spread.switch(model)
    if plan.ep_size == 1:  # Every rank computes all experts.
        with compat.summing_each_gradient_once():
            return stock(model, plan, meshes)

    layers = {name: module for name, module in model.named_modules() if is_experts(module)}
    if not layers:
        reason = _families.why_unsupported(model) or "it has none, or its quantisation method has replaced them"
        raise ValueError(f"torch_ep cannot spread the experts of {type(model).__name__}: {reason}")
    sizes = [_layout.sizes(module, name) for name, module in layers.items()]
    if (top_k := configured_top_k(model, list(layers.values()))) is None:
        raise ValueError(
            f"the config of {type(model).__name__} has no num_experts_per_tok; set it to the router's top-k"
        )
    model.ep_plan = _plan_with(layers, model.ep_plan)
    with compat.summing_each_gradient_once():
        model = stock(model, dataclasses.replace(plan, ep_implementation=NAME), meshes)

    max_tokens, headroom, spare_experts, timeout = settings
    group = ExpertGroup(
        meshes.get_mesh("ep").get_group(),
        num_experts=sizes[0].num_experts,
        top_k=top_k,
        hidden=sizes[0].hidden,
        max_tokens=_growth.FIRST_MAX_TOKENS if max_tokens is None else -(-max_tokens // plan.tp_size),
        intermediate=max(each.intermediate for each in sizes),
        device=torch.empty(0, device=meshes.get_mesh("ep").device_type).device,
        spare_experts=spare_experts,
        timeout=timeout,
        on_fault="defer",
    )
    if headroom is None:
        headroom = 8 if plan.dp_size > 1 else 2
    slices = Slices(meshes.get_mesh("tp"), verify=True) if plan.tp_size > 1 else None
    for name, module in layers.items():
        _experts.attach(module, _SummingShare(group, name, slices), None, headroom)
    mesh = meshes.get_mesh(("pp", "dp_replicate", "fsdp", "tp"))
    adopt(model, mesh)
    guard(model, group, mesh, slices)
    _generation.install(model, _spread.mark(model, group, mesh))
    if getattr(model, "is_quantized", False):
        _saving.gather_on_save(model)
    if max_tokens is None:
        _growth.follow(
            group, {entrance: _sliced(count, plan.tp_size) for entrance, count in _spread.entrances(model).items()}
        )
    return model


def _sliced(count: _growth.Count, slices: int) -> _growth.Count:
    return lambda args, kwargs: -(-count(args, kwargs) // slices)


def _plan_with(layers: dict[str, nn.Module], rules: dict[str, str]) -> dict[str, str]:
    """`rules`, with those for the experts' own tensors written anew: Llama 4 has none, and MXFP4 has other names."""
    modules = {compat.rule_name(name): module for name, module in layers.items()}
    rules = {
        name: style
        for name, style in rules.items()
        if name.rpartition(".")[0] not in modules or style != "grouped_gemm"
    }
    for name, module in modules.items():
        rules |= {f"{name}.{key}": "grouped_gemm" for key in _layout.parameters(module)} | {name: "ep_dispatch_experts"}
    return rules
