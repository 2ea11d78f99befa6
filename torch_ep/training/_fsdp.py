"""FSDP2 around expert parallelism: dense parameters are sharded over all ranks, experts over those that hold them."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Sequence
from types import MethodType, NoneType
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from torch_ep._compat import fsdp as compat
from torch_ep.training import _gradients, _setters, _units
from torch_ep.training._kinds import Layer, places
from torch_ep.training._mesh import Meshes

_HOLDER = "_torch_ep_parameters"
_OPTION_TYPES: dict[str, tuple[Any, ...]] = {
    "mp_policy": (MixedPrecisionPolicy,),
    "offload_policy": (OffloadPolicy,),
    "reshard_after_forward": (bool, int, NoneType),
    "shard_placement_fn": (Callable, NoneType),
    "ignored_params": (Collection, NoneType),
}


class Sharding:
    """Making one refuses what FSDP would, but only with the model half converted. `apply` follows the split."""

    def __init__(self, root: nn.Module, layers: list[Layer], meshes: Meshes, options: dict[str, Any]) -> None:
        _check_options(options, meshes)
        compat.validate_root(root, "parallelize with fsdp=True")
        if isinstance(root, FSDPModule):
            raise ValueError("model is sharded already; call parallelize in place of fully_shard, or with fsdp=False")
        self._root, self._meshes = root, meshes
        self._options = {name: value for name, value in options.items() if name != "ignored_params"}
        if meshes.size("pp") > 1 and options.get("reshard_after_forward") is None:
            self._options["reshard_after_forward"] = False  # or every micro-batch would gather again
        self._policy = options.get("mp_policy", MixedPrecisionPolicy())
        self._units = _units.plan(root, layers)
        ignored = set(options.get("ignored_params") or ())
        for parameters in self._units.dense.values():
            parameters[:] = [parameter for parameter in parameters if parameter not in ignored]
        self._check_dense()

        # The split replaces the experts' parameters, so what the options say about them is kept by name.
        self.ignored = {place for place, parameter in places(root).items() if parameter in ignored}
        self._placements = {
            (layer.module, name): self._chosen_placement(parameter)
            for layer in layers
            for name, parameter in layer.parameters().items()
        }

        # With nothing to gather, reduce, offload or look up, FSDP would only copy the experts around.
        self._manages_experts = (
            meshes.batches > meshes.size("ep")
            or isinstance(options.get("offload_policy"), CPUOffloadPolicy)
            or getattr(self._policy, "param_dtype_override_fn", None) is not None
        )
        for layer in layers if self._manages_experts and not compat.keeps_grad_dtype() else ():
            if not self._is_ignored(layer) and any(
                each.grad_dtype != each.dtype for each in layer.parameters().values()
            ):
                raise ValueError(
                    f"{layer.name} sets grad_dtype, which FSDP drops before torch 2.16; keep the experts in float32, "
                    "and pass mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)"
                )
        if self._manages_experts and any(layer.module is root for layer in layers) and self._units.dense[root]:
            raise ValueError(
                f"model ({type(root).__name__}) holds experts and dense parameters in one module, and FSDP needs a "
                "module for each; put it inside another module, and pass that"
            )

    def compute_dtype(self, layer: Layer) -> torch.dtype | None:
        if getattr(self._policy, "param_dtype_override_fn", None) is not None:
            return None
        return None if self._is_ignored(layer) else self._policy.param_dtype

    def apply(self) -> None:
        # Every rank of the job takes part in making a mesh, also in a stage that has no experts.
        units, mesh = self._units, self._meshes.experts if self._manages_experts else None
        inner = [None if mesh is None else self._shard_experts(unit, mesh) for unit in units.experts]
        for module, parameters in units.dense.items():
            if not isinstance(module, FSDPModule):
                options = self._options
                if any(layer.module is module for unit in units.experts for layer in unit.layers):
                    options = {**options, "mp_policy": dataclasses.replace(self._policy, cast_forward_inputs=False)}
                _shard([module], parameters, mesh=self._meshes.dense, **options)

        hosted: dict[nn.Module, list[nn.Module]] = {}
        for unit, own in zip(units.experts, inner, strict=True):
            layers = [layer for layer in unit.layers if not self._is_ignored(layer)]
            settings = _gradients.Settings(layers, unit.owner if own is None else unit.host, self._meshes.batches)
            if own is not unit.owner:
                _setters.pass_on(unit.owner, own, settings)
            if own is not None:
                for layer in unit.layers:
                    _setters.keep_averaging(layer.module, settings)
                if own is not unit.host:
                    hosted.setdefault(unit.host, []).append(own)
        _setters.prefetch_experts_too([*units.dense], hosted)

        # In backward FSDP prefetches one unit ahead by itself. A block and its experts are two.
        blocks: list[Any] = list(units.dense)[:-1]
        for previous, block in itertools.pairwise(blocks):
            if previous in hosted or block in hosted:
                block.set_modules_to_backward_prefetch([previous])

        _gradients.adopt(self._root, self._meshes.whole, leave=self.ignored)
        call_through_hooks(self._root)

    def _is_ignored(self, layer: Layer) -> bool:
        """Quantised matrices are frozen, and their scales must not be cast."""
        quantized = any(each.itemsize == 1 or not each.is_floating_point() for each in layer.parameters().values())
        return quantized or all((layer.module, name) in self.ignored for name in layer.names)

    def _chosen_placement(self, parameter: nn.Parameter) -> Any:
        choose = self._options.get("shard_placement_fn")
        return choose(parameter) if choose else None

    def _check_dense(self) -> None:
        names = {parameter: name for name, parameter in self._root.named_parameters()}
        shards, reshard = self._meshes.dense_shards, self._options.get("reshard_after_forward")
        for parameter in itertools.chain(*self._units.dense.values()):
            name, placement = names[parameter], self._chosen_placement(parameter)
            if parameter.ndim == 0:
                raise ValueError(
                    f"FSDP cannot shard the scalar {name}; give it shape [1], or list it in ignored_params"
                )
            if not parameter.is_contiguous():
                raise ValueError(f"FSDP cannot shard {name}, which is not contiguous; make it so")
            if isinstance(parameter, DTensor) and type(reshard) is int and 1 < reshard < shards:
                raise ValueError(f"{name} is a DTensor, so reshard_after_forward must be a bool, got {reshard}")
            if isinstance(placement, Shard):
                shape, dim = (
                    (parameter.to_local() if isinstance(parameter, DTensor) else parameter).shape,
                    placement.dim,
                )
                exists = -len(shape) <= dim < len(shape)
                if not exists or (dim % len(shape) and shape[dim] % shards and not compat.pads_every_dimension()):
                    raise ValueError(
                        f"shard_placement_fn chose dimension {dim} of {name}, whose shape is {tuple(shape)}; choose "
                        f"the first, or one that the {shards} shards divide"
                    )

    def _shard_experts(self, unit: _units.ExpertsUnit, mesh: DeviceMesh) -> nn.Module | None:
        """Returns the module that stands for the new unit, if there is anything to shard."""
        chosen = {
            parameter: self._placements[layer.module, name]
            for layer in unit.layers
            for name, parameter in layer.parameters().items()
            if (layer.module, name) not in self.ignored and not self._is_ignored(layer)
        }
        if not chosen:
            return None

        def placement(parameter: Any) -> Shard | None:
            # A rank may have fewer experts than there are shards, and a checkpoint needs even ones.
            shape, wish = parameter.to_local().shape, chosen[parameter]
            dims = [*([wish.dim % len(shape)] if isinstance(wish, Shard) else []), *range(len(shape))]
            return next((Shard(dim) for dim in dims if shape[dim] % self._meshes.expert_shards == 0), None)

        # Casting the inputs would round the router's weights.
        modules = [layer.module for layer in unit.layers]
        output_dtype = self._policy.output_dtype if modules[0] is self._root else None
        policy = dataclasses.replace(self._policy, cast_forward_inputs=False, output_dtype=output_dtype)
        options = {**self._options, "shard_placement_fn": placement, "mp_policy": policy}
        if type(ranks := options.get("reshard_after_forward")) is int:
            options["reshard_after_forward"] = ranks > 1  # The number counts ranks of the dense mesh.
        _shard(modules, list(chosen), mesh=mesh, **options)
        if unit.host is not modules[0]:
            compat.move_hooks(modules[0], unit.host)
        return modules[0]


def _shard(modules: list[nn.Module], parameters: Sequence[nn.Parameter], **options: Any) -> None:
    """Makes one unit of exactly these parameters."""
    others = {parameter for module in modules for parameter in module.parameters()} - set(parameters)
    # FSDP does not look inside the units below. It does keep every place of a parameter that it finds elsewhere.
    modules[0].add_module(_HOLDER, nn.ParameterList(parameters))
    try:
        fully_shard(modules if len(modules) > 1 else modules[0], ignored_params=others, **options)
    finally:
        delattr(modules[0], _HOLDER)


def call_through_hooks(root: nn.Module) -> None:
    """PEFT, for one, calls `model.forward(...)`, which would skip the hooks of FSDP and of the guard."""
    forward, called = root.forward, [False]

    @torch.compiler.disable
    def mark(value: bool, *_: Any) -> None:
        called[0] = value

    @functools.wraps(type(root).forward)
    def through_hooks(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs) if called[0] else self(*args, **kwargs)

    if isinstance(forward, MethodType):  # If not, it is a wrapper such as `torch.compile`'s.
        root.register_forward_pre_hook(functools.partial(mark, True))
        root.register_forward_hook(functools.partial(mark, False), always_call=True)
        root.forward = MethodType(through_hooks, root)


def _check_options(options: dict[str, Any], meshes: Meshes) -> None:
    if unknown := [name for name in options if name not in inspect.signature(fully_shard).parameters]:
        raise TypeError(f"neither parallelize nor fully_shard takes {', '.join(unknown)}")
    if own := [name for name in options if name in ("module", "dp_mesh_dims")]:
        raise TypeError(f"parallelize chooses fully_shard's modules and meshes itself, so it takes no {own[0]}")
    for name, kinds in _OPTION_TYPES.items():
        if name in options and not isinstance(options[name], kinds):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise TypeError(f"{name} must be of type {wanted}, got {options[name]!r}")
    for name in "param_dtype", "reduce_dtype", "output_dtype":
        if not isinstance(dtype := getattr(options.get("mp_policy"), name, None), torch.dtype | None):
            raise TypeError(f"mp_policy.{name} must be a torch.dtype or None, got {dtype!r}")
    ranks, shards = options.get("reshard_after_forward"), meshes.dense_shards
    if type(ranks) is int and (ranks < 1 or shards % ranks):
        raise ValueError(f"reshard_after_forward must divide the {shards} ranks that shard a parameter, got {ranks}")
