"""The kinds of experts module that `parallelize` can spread. `nn` and the integrations register theirs here."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torch_ep._group import ExpertGroup
from torch_ep.training._share import Share

_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")


Place = tuple[nn.Module, str]  # where a parameter sits: a module, and its name there


def places(root: nn.Module) -> dict[Place, nn.Parameter]:
    named = ((module, module.named_parameters(recurse=False, remove_duplicate=False)) for module in root.modules())
    return {(module, name): parameter for module, parameters in named for name, parameter in parameters}


class Sizes(NamedTuple):
    num_experts: int
    hidden: int
    intermediate: int


@dataclass(frozen=True, kw_only=True)
class Kind:
    """One kind of experts module. `check` and `sizes` refuse with a `ValueError`, before the model has changed.

    Attributes:
        check: sees every model first, whether or not it holds this kind.
        recognises: whether a module is of this kind.
        sizes: takes the module and its name.
        parameters: names the module's parameters whose first dimension is the expert. Its others are dense.
        attach: takes the module, its share, `saved_rows` (None keeps the module's own) and `headroom`.
        converted: takes the finished model, its modules of this kind, the group and the mesh.
        entrances: the modules of a model whose inputs tell how many tokens it gets, and how to count them.
    """

    check: Callable[[nn.Module], None] = lambda model: None
    recognises: Callable[[nn.Module], bool]
    sizes: Callable[[Any, str], Sizes]
    parameters: Callable[[Any], Iterable[str]]
    attach: Callable[[Any, Share, int | None, int], None]
    converted: Callable[[nn.Module, list[Any], ExpertGroup, DeviceMesh], None] = lambda model, experts, group, mesh: (
        None
    )
    entrances: Callable[[nn.Module], Mapping[nn.Module, Callable[..., int]]] = lambda model: {}


class Layer(NamedTuple):
    """An experts module of a model."""

    name: str
    module: nn.Module
    kind: Kind
    sizes: Sizes
    names: tuple[str, ...]  # of the parameters that are split by expert

    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: getattr(self.module, name) for name in self.names}


_kinds: list[Kind] = []


def register(kind: Kind) -> None:
    """Of two kinds that recognise a module, the later one gets it."""
    _kinds.insert(0, kind)


def find_layers(model: nn.Module) -> list[Layer]:
    for kind in _kinds:
        kind.check(model)
    layers = []
    for name, module in model.named_modules():
        if found := next((kind for kind in _kinds if kind.recognises(module)), None):
            name = name or "model"
            layers.append(Layer(name, module, found, found.sizes(module, name), tuple(found.parameters(module))))
    return layers


def configured_top_k(model: nn.Module, experts: list[Any]) -> int | None:
    """What the first `config` that has such a setting says."""
    configs = (getattr(module, "config", None) for module in (*experts, *model.modules()))
    settings = (getattr(config, name, None) for config in configs for name in _TOP_K_NAMES)
    return next((top_k for top_k in settings if isinstance(top_k, int)), None)
