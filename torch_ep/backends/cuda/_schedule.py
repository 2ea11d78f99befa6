"""How long the windows, lags and rings of the GEMM kernels are. These set speed and memory, never a bit of a result.

The exception is the backward's window, where float32 sums are carried, which is therefore a constant.
"""

import functools
import math
from typing import NamedTuple

from torch_ep.backends.cuda._source import C
from torch_ep.backends.cuda._steps import ceil_div

_BACKWARD_WINDOW_TILES = 21
_RING_BYTES = 2**30  # the backward shortens its lags to stay near this
_PULL_BYTES = 32768  # per ticket
_HANDOVER_STAGES = 24  # from a task's ticket to its signal, beyond its own main loop


class Schedule(NamedTuple):
    window_tiles: int
    window_rows: int  # of a ring slot
    most_windows: int
    ring: int  # windows of pulled rows
    lag: int  # windows from a GEMM to the one that reads its result
    second: int  # forward: windows in the activation ring. Backward: the lag after recomputing
    pull_shift: int
    opening: int
    row_box: int


class Load(NamedTuple):
    """The shapes of a call, and the rows to expect: a guess, since the host never learns the counts."""

    hidden: int
    intermediate: int
    experts: int
    expected_rows: int
    most_rows: int
    sms: int
    cooperative: bool  # a quantised forward, which has tiles of its own
    gathers: bool  # no rows are pulled, so a longer lag holds little more

    @property
    def tile_rows(self) -> int:
        return int(C.kCooperativeRows if self.cooperative else C.kTileRows)

    @property
    def read_once(self) -> bool:
        """Whether nearly every expert has one tile of rows, if any."""
        return 2 * self.expected_rows <= self.experts * self.tile_rows

    def window_rows(self, window_tiles: int) -> int:
        return min(window_tiles * self.tile_rows, ceil_div(self.most_rows or 1, C.kBox) * C.kBox)

    def most_windows(self, window_tiles: int) -> int:
        return self.experts + self.most_rows // (window_tiles * self.tile_rows)

    def windows_in_flight(self, window_tiles: int, gemms: float) -> float:
        """How many windows pass while one task of depth H runs, if a window costs `gemms` times its first GEMM."""
        tiles = ceil_div(self.expected_rows or 1, self.experts * self.tile_rows)
        box = C.kBox * (1 + self.cooperative)  # gates in a tile, and depth of a stage
        tasks = tiles / ceil_div(tiles, window_tiles) * ceil_div(self.intermediate, box) * gemms
        return float(self.sms * (1 + _HANDOVER_STAGES * box / self.hidden) / tasks)

    def schedule(self, window_tiles: int, in_flight: float, ring: int, lag: int, second: int) -> Schedule:
        pull_shift = max(2, min(32, _PULL_BYTES // (2 * self.hidden))).bit_length() - 1
        rows = self.window_rows(window_tiles)
        opening = self.sms * C.kGemmThreads // 32 // 2
        if not self.read_once:  # The GEMMs start once every block can have a first task, with rows to spare.
            tickets = (min(rows, self.expected_rows // self.experts) >> pull_shift) + 1
            opening = min(opening, math.ceil(1.4 * in_flight) * tickets)
        windows = self.most_windows(window_tiles)
        # A box costs the loader time, and its rows past a tile's last cost bandwidth. Each block loads half a tile.
        half = min(self.expected_rows // self.experts, self.tile_rows) // 2
        row_box = max(box for box in (8, 16, 32, self.tile_rows // 2) if box <= max(half, 8))
        return Schedule(window_tiles, rows, windows, min(ring, windows), lag, second, pull_shift, opening, row_box)


@functools.lru_cache(maxsize=1024)
def forward_schedule(load: Load) -> Schedule:
    # A window's rows share each read of the weights, so heavy experts get long windows. Light ones stay in L2 from
    # one window to the next, and short windows keep the rings there too.
    window_tiles = max(3, min(12 + 6 * load.cooperative, 2 * load.intermediate // load.tile_rows))
    in_flight = load.windows_in_flight(window_tiles, 1.5)
    # A longer lag leaves more short tasks to even out the end, which counts when rows or windows are few.
    windows = max(load.experts, load.expected_rows / (window_tiles * load.tile_rows))
    lag = math.ceil((2.5 if load.read_once or windows < 5 * in_flight else 1.25) * in_flight)
    activation_windows = min(lag + math.ceil(in_flight) + 1, load.most_windows(window_tiles))
    # Pulling many rows takes about as long as a task, so the token ring holds as many windows again.
    ring = math.ceil(in_flight) + max(2, 0 if load.read_once else math.ceil(in_flight))
    return load.schedule(window_tiles, in_flight, ring, lag, activation_windows)


@functools.lru_cache(maxsize=1024)
def backward_schedule(load: Load, gemms: float, may_recompute: bool) -> Schedule:
    window_tiles = _BACKWARD_WINDOW_TILES
    window_bytes = load.window_rows(window_tiles) * (2 * load.hidden + 3 * load.intermediate) * 2
    # The ring holds each lag, one more for the last phases to finish, and the windows being pulled.
    lags = 2 + may_recompute
    room = _RING_BYTES // window_bytes
    in_flight = load.windows_in_flight(window_tiles, gemms)
    wanted = (6 if load.gathers else 2) * in_flight
    lag = max(1, min(math.ceil(wanted), (room - 2) // lags))
    return load.schedule(window_tiles, in_flight, lags * lag + 2 + (lags * lag + 2 < room), lag, lag * may_recompute)
