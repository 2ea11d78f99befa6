"""How long the windows, lags and rings of the GEMM kernels are. These set speed and memory, never a bit of a result.

The exception is the backward's window, where float32 sums are carried, which therefore depends on the kernel alone.
"""

import math
from typing import NamedTuple

from torch_ep.backends.cuda.config import Variant
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import ceil_div

_BACKWARD_WINDOW_TILES = 21
_ADAPTED_WINDOW_TILES = 8
_ADAPTED_WINDOW_WORK = 12 * 2**20  # tiles * H * I
_RING_BYTES = 2**30  # the backward shortens its lags to stay near this
_PULL_BYTES = 32768  # per ticket
_LINKED_PULL_BYTES = 24576  # Smaller tickets keep a link busier.
_FEW_PULL_VALUES = 8192  # per ticket, in any format, when experts have few rows
_HANDOVER_STAGES = 24  # from a task's ticket to its signal, beyond its own main loop


class Schedule(NamedTuple):
    window_tiles: int
    window_rows: int  # of a ring slot
    most_windows: int
    ring_windows: int  # of pulled rows
    lag_windows: int  # from a GEMM to the one that reads its result
    pull_shift: int  # a pull ticket is 2 ** this many rows
    opening_tickets: int  # of pulls, which every warp takes before the GEMMs start
    box_rows: int  # that one TMA load reads from a ring
    activation_windows: int = 0  # of the forward's ring of activations
    recompute_lag_windows: int = 0  # of the backward, from recomputing the pre-activations to using them
    narrow_lag_windows: int = 0  # with adapters, from narrowing a GEMM's rows to that GEMM


class Workload(NamedTuple):
    """The shapes of a call, and the rows to expect: a guess, since the host never learns the counts."""

    variant: Variant
    experts: int
    spare_experts: int
    expected_rows: int
    most_rows: int
    sms: int

    @property
    def read_once(self) -> bool:
        """Whether nearly every expert has one tile of rows, if any."""
        return 2 * self.expected_rows <= self.experts * self.variant.tile_rows

    @property
    def down_cost(self) -> float:
        """Of the GEMM with `down`, as a multiple of the one with `gate_up`."""
        return self.variant.intermediate / self.variant.pre_activations

    def window_rows(self, window_tiles: int) -> int:
        return min(window_tiles * self.variant.tile_rows, ceil_div(self.most_rows or 1, C.kBox) * C.kBox)

    def most_windows(self, window_tiles: int) -> int:
        return self.experts + self.spare_experts + self.most_rows // (window_tiles * self.variant.tile_rows)

    def windows_in_flight(self, window_tiles: int, gemms: float) -> float:
        """How many windows pass while one task of depth H runs, if a window costs `gemms` times its first GEMM."""
        variant = self.variant
        tiles = ceil_div(self.expected_rows or 1, self.experts * variant.tile_rows)
        tasks = tiles / ceil_div(tiles, window_tiles) * ceil_div(variant.pre_activations, 2 * variant.box) * gemms
        return self.sms * (1 + _HANDOVER_STAGES * variant.box / variant.hidden) / tasks

    def narrow_lag(self, in_flight: float) -> int:
        """Narrowing takes less time than a GEMM's task."""
        return math.ceil(0.75 * in_flight) * self.variant.adapted

    def pulls(self, window_tiles: int, in_flight: float) -> tuple[int, int]:
        """`Schedule.pull_shift`, and `Schedule.opening_tickets`."""
        variant, half_the_warps = self.variant, self.sms * C.kGemmThreads // 32 // 2
        if self.read_once:  # Small tickets spread few rows over many warps.
            shift = _pull_shift(_FEW_PULL_VALUES // variant.hidden)
            if variant.linked or variant.backward:
                return shift, half_the_warps
            # Device memory idles during the opening, so it is short: half-size tickets, and two for each block.
            return max(1, shift - 1), 2 * self.sms
        pull_bytes = _LINKED_PULL_BYTES if variant.linked else _PULL_BYTES
        shift = _pull_shift(pull_bytes // (variant.hidden * variant.row_element_bytes))
        # The GEMMs start once every block can have a first task, with rows to spare.
        tickets = (min(self.window_rows(window_tiles), self.expected_rows // self.experts) >> shift) + 1
        return shift, min(half_the_warps, math.ceil(1.4 * in_flight) * tickets)

    def schedule(self, window_tiles: int, in_flight: float, ring_windows: int, lag_windows: int) -> Schedule:
        pull_shift, opening = self.pulls(window_tiles, in_flight)
        rows, tile_rows = self.window_rows(window_tiles), self.variant.tile_rows
        windows = self.most_windows(window_tiles)
        # A box costs the loader time, and its rows past a tile's last cost bandwidth. Each block loads half a tile.
        half = min(self.expected_rows // self.experts, tile_rows) // 2
        return Schedule(
            window_tiles=window_tiles,
            window_rows=rows,
            most_windows=windows,
            ring_windows=min(ring_windows, windows),
            lag_windows=lag_windows,
            pull_shift=pull_shift,
            opening_tickets=opening,
            box_rows=max(box for box in (8, 16, 32, tile_rows // 2) if box <= max(half, 8)),
            narrow_lag_windows=self.narrow_lag(in_flight),
        )


def _pull_shift(rows: int) -> int:
    """A warp has a lane for each row of its ticket."""
    return max(2, min(32, rows)).bit_length() - 1


def forward_schedule(work: Workload) -> Schedule:
    # A window's rows share each read of the matrices, so heavy experts get long windows. Light ones stay in L2 from
    # one window to the next, and short windows keep the rings there too. Over a link they are shorter still, since
    # nothing hides the first window's pulls or the last one's pushes.
    variant = work.variant
    rows = variant.intermediate * (1 if variant.linked and variant.narrow else 2)
    window_tiles = max(3, min(12 + 6 * variant.cooperative, rows // variant.tile_rows))
    in_flight = work.windows_in_flight(window_tiles, 1 + work.down_cost)
    # A longer lag leaves more short tasks to even out the end, which counts when windows are few. With few rows,
    # a short one mixes the two GEMMs, which keeps device memory busier.
    windows = max(work.experts, work.expected_rows / (window_tiles * variant.tile_rows))
    long = windows < 5 * in_flight and not work.read_once
    # Among peers GEMM 2 is spread over its step, so its first tasks come a window sooner.
    lag = math.ceil((2.5 if long else 1.25) * in_flight) + variant.linked
    narrow_lag = work.narrow_lag(in_flight)
    activation_windows = min(lag + narrow_lag + math.ceil(in_flight) + 1, work.most_windows(window_tiles))
    # Pulling many rows takes about as long as a task, so the token ring holds as many windows again.
    ring = narrow_lag + math.ceil(in_flight) + max(2, 0 if work.read_once else math.ceil(in_flight))
    return work.schedule(window_tiles, in_flight, ring, lag)._replace(activation_windows=activation_windows)


def _backward_window_tiles(variant: Variant) -> int:
    """Long windows carry sums less often, and short ones need less memory.

    Adapters' carries are tiny. But each waits for the one before, so a window must still last longer than that takes.
    """
    if not variant.adapted:
        return _BACKWARD_WINDOW_TILES
    tiles = ceil_div(_ADAPTED_WINDOW_WORK, variant.hidden * variant.intermediate)
    return max(_ADAPTED_WINDOW_TILES, min(tiles, _BACKWARD_WINDOW_TILES))


def backward_schedule(work: Workload, gemms: float, may_recompute: bool) -> Schedule:
    """`gemms` is the work of a window, as a multiple of the forward's first GEMM."""
    window_tiles, variant = _backward_window_tiles(work.variant), work.variant
    row_bytes = (2 * variant.hidden + variant.pre_activations + variant.intermediate) * 2
    # The ring holds each lag, one more for the last phases to finish, and the windows being pulled.
    lags = 2 + may_recompute
    room = _RING_BYTES // (work.window_rows(_BACKWARD_WINDOW_TILES) * row_bytes)  # Shorter windows get no more slots.
    in_flight = work.windows_in_flight(window_tiles, gemms)
    wanted = (6 if variant.gathers else 2) * in_flight  # With no rows pulled, a longer lag holds little more.
    narrow_lag = min(work.narrow_lag(in_flight), max(1, (room - 2) // (lags + 2)))
    lag = max(1, min(math.ceil(wanted), (room - 2 - 2 * narrow_lag) // lags))
    ring = lags * lag + 2 * narrow_lag + 2
    schedule = work.schedule(window_tiles, in_flight, ring + (ring < room), lag)
    return schedule._replace(recompute_lag_windows=lag * may_recompute, narrow_lag_windows=narrow_lag)
