"""A model of the traffic between GPUs. Nothing here is measured."""

import math
from collections.abc import Iterator

from torch_ep.cli._layers import SHAPES, Shape
from torch_ep.cli._output import Row

MODELS = {
    "deepseek-v3": SHAPES["deepseek-v3/8"]._replace(experts=256),
    "qwen3-30b": SHAPES["qwen3-30b"],
    "fine-7b": SHAPES["fine-7b"],
}
RANKS_PER_DOMAIN = 8
NVLINK_GB_S = 450  # each way
NETWORK_GB_S = 50
TFLOP_S = 650

TITLE = (
    f"A MODEL, not a measurement: one forward, with each shape's T on every rank, uniform routing and domains of "
    f"{RANKS_PER_DOMAIN}.\nMB are per rank and direction. It assumes {NVLINK_GB_S} GB/s of NVLink, {NETWORK_GB_S} GB/s "
    f"of network and {TFLOP_S} TFLOP/s of GEMMs.\nThe three overlap, so a layer takes at least the longest."
)


def model() -> Iterator[Row]:
    for name, shape in MODELS.items():
        for ranks in (8, 16, 32, 64, 128, 256):
            if ranks <= shape.experts:
                yield {"shape": name, "ranks": ranks, **_layer(shape, ranks)}


def _chance_of_needing(shape: Shape, parts: int) -> float:
    """That a token picks an expert in a given one of `parts` equal parts."""
    others = shape.experts - shape.experts // parts
    return 1 - math.comb(others, shape.top_k) / math.comb(shape.experts, shape.top_k)


def _layer(shape: Shape, ranks: int) -> Row:
    domains, tokens_mb = ranks // RANKS_PER_DOMAIN, shape.tokens * 2 * shape.hidden / 1e6
    # A token crosses the network once per other domain that it needs, and one sum comes back.
    network = 2 * tokens_mb * (domains - 1) * _chance_of_needing(shape, domains)
    # It crosses NVLink once per other rank that it needs, and a row comes back for each of its slots there.
    nvlink = tokens_mb * (1 - 1 / RANKS_PER_DOMAIN) * (ranks * _chance_of_needing(shape, ranks) + shape.top_k)
    gemms = 6 * shape.tokens * shape.top_k * shape.hidden * shape.intermediate / TFLOP_S / 1e9
    ms = {"GEMMs": gemms, "NVLink": nvlink / NVLINK_GB_S, "network": network / NETWORK_GB_S}
    return {
        "NVLink MB": nvlink,
        "network MB": network,
        **{f"{part} ms": time for part, time in ms.items()},
        "limit": max(ms, key=ms.__getitem__),
    }
