"""Divides a model into FSDP's units, without changing it.

A *block* is a child of a list that holds experts, or another layer of that list. Each block is a unit, and the root
has the rest. Experts are sharded over other ranks than dense parameters, so they form units of their own.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from torch import nn
from torch.distributed.fsdp import FSDPModule

from torch_ep._compat.modules import layer_classes
from torch_ep.training._kinds import Layer

_LISTS = (nn.ModuleList, nn.ModuleDict)
Path = list[nn.Module]  # from the root to a module


@dataclass
class ExpertsUnit:
    layers: list[Layer]  # several if they share a parameter
    owner: nn.Module  # the block or root that would hold them if they were dense
    host: nn.Module  # whose calls gather and free them. FSDP's hooks inside a block would break its compiled graph


@dataclass
class Units:
    dense: dict[nn.Module, list[nn.Parameter]]  # the blocks in order, and then the root
    experts: list[ExpertsUnit]


def plan(root: nn.Module, layers: list[Layer]) -> Units:
    paths = [_path(root, name) for name, _ in root.named_modules(remove_duplicate=False)]
    experts = {layer.module for layer in layers}
    blocks = _find_blocks(root, paths, experts)

    owners: dict[nn.Module, set[nn.Module]] = defaultdict(set)  # several for a shared module
    for path in paths:
        if not any(isinstance(module, FSDPModule) for module in path):  # The caller has sharded those.
            owners[path[-1]].add(next((module for module in path if module in blocks), root))

    # What several blocks use goes to the root, which stays gathered around all of them.
    def one(candidates: set[nn.Module]) -> nn.Module:
        return next(iter(candidates)) if len(candidates) == 1 else root

    split = {parameter for layer in layers for parameter in layer.parameters().values()}
    users: dict[nn.Parameter, set[nn.Module]] = defaultdict(set)
    for module, units in owners.items():
        for parameter in module.parameters(recurse=False):
            if parameter not in split:
                users[parameter] |= units
    dense: dict[nn.Module, list[nn.Parameter]] = {unit: [] for unit in (*blocks, root)}
    for parameter, units in users.items():
        dense[one(units)].append(parameter)

    planned = []
    for tied in _tied(layers):
        owner = one(set().union(*(owners[layer.module] for layer in tied)))
        # Gathering every layer's experts around the root would hold them all at once.
        alone = owner is root and len(tied) == 1 and len(layers) > 1
        planned.append(ExpertsUnit(tied, owner, tied[0].module if alone else owner))
    return Units(dense, planned)


def _path(root: nn.Module, name: str) -> Path:
    return list(itertools.accumulate(filter(None, name.split(".")), nn.Module.get_submodule, initial=root))


def _find_blocks(root: nn.Module, paths: list[Path], experts: set[nn.Module]) -> dict[nn.Module, None]:
    """In the model's order. A module that FSDP gathers must be called, so only what looks like a layer is one."""

    def listed(path: Path) -> tuple[nn.Module, nn.Module] | None:
        """The outermost list on `path`, and its child."""
        pairs = (
            (parent, child)
            for kind in (_LISTS, nn.Sequential)
            for parent, child in itertools.pairwise(path)
            if isinstance(parent, kind) and not isinstance(child, _LISTS)
        )
        return next(pairs, None)

    # A pipeline stage may have no experts.
    anchors = [path for path in paths if path[-1] in experts or (not experts and next(path[-1].children(), None))]
    found = [pair for pair in map(listed, anchors) if pair is not None]
    lists, wanted = {parent for parent, _ in found}, {child for _, child in found}
    layer_names = layer_classes(root)  # such as a vision tower's

    blocks: dict[nn.Module, None] = {}
    for *above, module in paths:
        sibling = bool(above) and above[-1] in lists and next(module.children(), None) is not None
        if not above or not (module in wanted or sibling or type(module).__name__ in layer_names):
            continue
        free = not any(each in blocks or each in experts or isinstance(each, FSDPModule) for each in (*above, module))
        if free and type(module).forward is not nn.Module.forward:
            blocks[module] = None
    return blocks


def _tied(layers: list[Layer]) -> list[list[Layer]]:
    """Joins the layers that share a parameter."""
    sets: list[list[Layer]] = []
    for layer in layers:
        own = set(layer.parameters().values())
        joined = [tied for tied in sets if any(own & set(other.parameters().values()) for other in tied)]
        sets = [tied for tied in sets if not any(tied is each for each in joined)]
        sets.append([*itertools.chain(*joined), layer])
    return sets
