"""The gradients of the experts' tensors, as the backward kernel sums them. L experts per rank."""

from typing import NamedTuple

from torch_ep.backends._contract import Needs
from torch_ep.backends.cuda.plans.experts import Layer
from torch_ep.backends.cuda.plans.plan import Fields, named
from torch_ep.backends.cuda.plans.steps import Output, scalars
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import ceil_div, owed_floats

_NO_TASK = 2**31 - 1


class Products(NamedTuple):
    listed: list[Fields]
    outputs: list[Output]
    tasks: int  # for each window
    tiles: int  # in a carry
    owed_floats: int  # what all take in an inbox

    @property
    def padded(self) -> list[Fields]:
        return self.listed + [{"first_task": _NO_TASK}] * (C.kMostProducts - len(self.listed))


def wanted(layer: Layer, needs: Needs, summed: tuple[str, ...], cluster_blocks: int) -> Products:
    """Each gradient is the [L, n, m] sums of products of two rings."""
    variant = layer.variant
    d_pre, d_out = (C.kHiddenDeep, variant.pre_activations), (C.kGradDeep, variant.hidden)
    tokens, weighted = (C.kTokenDeep, variant.hidden), (C.kWeightedDeep, variant.intermediate)
    first, second = (each.rank if each else 0 for each in layer.adapters)
    rings = {
        "gate_up": (tokens, d_pre) if variant.gate_up_transposed else (d_pre, tokens),
        "down": (weighted, d_out) if variant.down_transposed else (d_out, weighted),
        "gate_up_bias": ((C.kOnesDeep, 1), d_pre),
        "down_bias": ((C.kWeightsDeep, 1), d_out),
        "gate_up_lora_a": ((C.kLowDeep + C.kFromGateUp, first), tokens),
        "gate_up_lora_b": ((C.kLowDeep + C.kIntoGateUp, first), d_pre),
        "down_lora_a": ((C.kLowDeep + C.kFromDown, second), weighted),
        "down_lora_b": ((C.kLowDeep + C.kIntoDown, second), d_out),
    }
    factors = {factor.name: factor for each in layer.adapters if each for factor in (each.a, each.b)}
    listed, outputs, tasks, tiles, owed = [], [], 0, 0, 0
    for name, ((n_map, n), (m_map, m)) in rings.items():
        if not getattr(needs, name):
            continue
        address, wide = named(f"d_{name}"), name in factors and factors[name].wide
        target: Fields = {"sums" if name in summed else "out": address}
        if name in factors:
            target = {"thin": scalars(address, wide), "thin_transposed": name.endswith("_b")}
        if name not in summed:
            outputs.append(Output(address, layer.experts * m * n * (4 if wide else 2)))
        places = {"first_task": tasks, "first_tile": tiles, "first_owed": owed}
        listed.append({**target, "a_map": m_map, "b_map": n_map, "m": m, "n": n, **places})
        if name in factors:
            sweeps = ceil_div(m, cluster_blocks * C.kThinFeatures)
            tasks += ceil_div(sweeps, C.kThinSweeps) * ceil_div(n, C.kThinSlices * C.kSliceRanks)
            tiles += ceil_div(owed_floats(n, m), C.kTileFeatures * C.kTileRows)
        else:
            m_tiles, n_tiles = ceil_div(m, C.kTileFeatures), ceil_div(n, C.kTileRows)
            tasks += ceil_div(m_tiles, cluster_blocks) * n_tiles
            tiles += m_tiles * n_tiles
        owed += owed_floats(n, m)
    return Products(listed, outputs, tasks, tiles, owed)
