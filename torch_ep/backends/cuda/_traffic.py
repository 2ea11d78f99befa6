"""A model of what a fused forward moves over NVLink, under uniform routing. Its rates are stated, not measured."""

import functools
import math
from typing import NamedTuple

NVLINK_GB_S = 450  # each way
TFLOP_S = 650
_LAUNCH_MS = 0.005


class Traffic(NamedTuple):
    """Of one rank. Every rank has `tokens`, and they share `experts`."""

    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    ranks: int
    ranks_per_domain: int

    def chance_of_needing(self, parts: int) -> float:
        """That a token picks an expert in a given one of `parts` equal parts."""
        picks = min(self.top_k, self.experts)
        return 1 - math.comb(self.experts - self.experts // parts, picks) / math.comb(self.experts, picks)

    @property
    def gemm_ms(self) -> float:
        return 6 * self.tokens * self.top_k * self.hidden * self.intermediate / TFLOP_S / 1e9

    @property
    def rows_mb(self) -> float:
        """The rows that it pulls from its peers. As many results come back to it."""
        return self._remote_mb(self.top_k)

    @property
    def tokens_mb(self) -> float:
        """The distinct tokens among those rows."""
        return self._remote_mb(self.ranks * self.chance_of_needing(self.ranks))

    def _remote_mb(self, copies: float) -> float:
        return self.tokens * copies * (1 - 1 / self.ranks_per_domain) * 2 * self.hidden / 1e6

    @property
    def pulling_ms(self) -> float:
        """The GEMMs run beside the pull of every row, and the push of every result."""
        return max(self.gemm_ms, 2 * self.rows_mb / NVLINK_GB_S)

    @property
    def fetching_ms(self) -> float:
        """Each token is fetched once, ahead of the GEMMs, which then run beside the push alone."""
        return _LAUNCH_MS + self.tokens_mb / NVLINK_GB_S + max(self.gemm_ms, self.rows_mb / NVLINK_GB_S)


@functools.lru_cache(maxsize=1024)
def fetching_pays(traffic: Traffic) -> bool:
    """It needs room for every rank's tokens, which is granted only up to that of a rank's own results."""
    fits = traffic.ranks == traffic.ranks_per_domain <= traffic.top_k
    return fits and traffic.fetching_ms < traffic.pulling_ms
