"""A model of the traffic between GPUs. Nothing here is measured."""

from collections.abc import Iterator

from torch_ep.backends.cuda._traffic import NVLINK_GB_S, TFLOP_S, Traffic, fetching_pays
from torch_ep.cli._layers import SHAPES
from torch_ep.cli._output import Row

MODELS = {
    "deepseek-v3": SHAPES["deepseek-v3/8"]._replace(experts=256),
    "qwen3-30b": SHAPES["qwen3-30b"],
    "fine-7b": SHAPES["fine-7b"],
}
RANKS_PER_DOMAIN = 8
NETWORK_GB_S = 50

TITLE = (
    f"A MODEL, not a measurement: one forward, with each shape's T on every rank, uniform routing and domains of "
    f"{RANKS_PER_DOMAIN}.\nMB are per rank and direction. It assumes {NVLINK_GB_S} GB/s of NVLink, which overlaps "
    f"{TFLOP_S} TFLOP/s of GEMMs, and {NETWORK_GB_S} GB/s of network, which does not.\nRows are pulled beside the "
    "GEMMs, or each token is fetched once ahead of them, as the kernels would choose."
)


def model() -> Iterator[Row]:
    for name, shape in MODELS.items():
        for ranks in (8, 16, 32, 64, 128, 256):
            if ranks <= shape.experts:
                yield {"shape": name, **_layer(Traffic(*shape, ranks, RANKS_PER_DOMAIN))}


def _layer(traffic: Traffic) -> Row:
    # A token crosses the network once per other domain that it needs, and one sum comes back.
    domains = traffic.ranks // RANKS_PER_DOMAIN
    network = 2 * traffic.tokens * (domains - 1) * traffic.chance_of_needing(domains) * 2 * traffic.hidden / 1e6
    fetches = fetching_pays(traffic)
    nvlink = (traffic.tokens_mb if fetches else traffic.rows_mb) + traffic.rows_mb
    ms = {"GEMMs": traffic.gemm_ms, "NVLink": nvlink / NVLINK_GB_S, "network": network / NETWORK_GB_S}
    return {
        "ranks": traffic.ranks,
        "tokens": "fetched" if fetches else "pulled",
        "NVLink MB": nvlink,
        "network MB": network,
        **{f"{part} ms": time for part, time in ms.items()},
        "layer ms, pulling": traffic.pulling_ms + ms["network"],
        "fetching": traffic.fetching_ms + ms["network"],
        "limit": max(ms, key=ms.__getitem__),
    }
