"""A model of the traffic between GPUs. Nothing here is measured."""

import math
from collections.abc import Iterator

from torch_ep.cli._layers import Shape
from torch_ep.cli._output import Row

DEEPSEEK = Shape(4096, 7168, 2048, 256, 8)
RANKS_PER_DOMAIN = 8
NVLINK_GB_S = 450
NETWORK_GB_S = 50
TFLOP_S = 650

TITLE = (
    f"A MODEL, not a measurement: one DeepSeek-V3 forward, T={DEEPSEEK.tokens} per rank, uniform routing, domains of "
    f"{RANKS_PER_DOMAIN}.\nMB are per rank and direction. It assumes {NVLINK_GB_S} GB/s of NVLink, which overlaps "
    f"{TFLOP_S} TFLOP/s of GEMMs, and {NETWORK_GB_S} GB/s of network, which does not."
)


def model() -> Iterator[Row]:
    tokens, hidden, intermediate, _, top_k = DEEPSEEK
    mb_per_row = 2 * hidden / 1e6
    gemm_ms = 6 * tokens * top_k * hidden * intermediate / TFLOP_S / 1e9
    for ranks in (8, 16, 32, 64, 128, 256):
        domains = ranks // RANKS_PER_DOMAIN
        # A token crosses the network once per other domain that it needs, and one sum comes back.
        network = 2 * tokens * (domains - 1) * chance_of_needing(domains) * mb_per_row
        # Inside a domain, each row is pulled from the rank that holds its token, and its result is pushed back.
        remote = 1 - 1 / RANKS_PER_DOMAIN
        rows = tokens * top_k * remote
        distinct_tokens = tokens * ranks * chance_of_needing(ranks) * remote
        nvlink = 2 * rows * mb_per_row
        ms = {"GEMMs": gemm_ms, "NVLink": nvlink / NVLINK_GB_S, "network": network / NETWORK_GB_S}
        yield {
            "ranks": ranks,
            "NVLink MB": nvlink,
            "if pulled once per rank": (distinct_tokens + rows) * mb_per_row,
            "network MB": network,
            **{f"{part} ms": time for part, time in ms.items()},
            "layer ms": max(ms["GEMMs"], ms["NVLink"]) + ms["network"],
            "limit": max(ms, key=ms.__getitem__),
        }


def chance_of_needing(parts: int) -> float:
    """That a token picks an expert in a given one of `parts` equal parts."""
    experts, top_k = DEEPSEEK.experts, DEEPSEEK.top_k
    return 1 - math.comb(experts - experts // parts, top_k) / math.comb(experts, top_k)
