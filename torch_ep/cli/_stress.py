"""`python -m torch_ep stress`."""

import argparse
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import torch_ep
from torch_ep.backends import cuda
from torch_ep.cli._card import Card, why_no_card
from torch_ep.cli._layers import SHAPES, Layer, Shape, random_layer, train, trainable
from torch_ep.cli._output import Row, progress, table
from torch_ep.cli._ranks import ranks_on
from torch_ep.testing._competitor import Competitor, grid_barrier_finishes, hold_sms

REPLAYS = 3
STARTS = ("before", "after")
SLACK = 1.15  # How much slower than the share of free SMs the fused forward aims to be, with up to half held.


def _moe(layer: Layer, group: torch_ep.ExpertGroup, headroom: int) -> Sequence[Tensor]:
    with torch.no_grad():
        return [torch_ep.mega_moe(*layer, group, headroom=headroom)]


def _moe_backward(layer: Layer, group: torch_ep.ExpertGroup, headroom: int) -> Sequence[Tensor]:
    return train(partial(torch_ep.mega_moe, group=group, headroom=headroom), trainable(layer), grad=layer.x)


def _unfused_ops(layer: Layer, group: torch_ep.ExpertGroup, headroom: int) -> Sequence[Tensor]:
    x, ids, weights, _, _ = trainable(layer)
    capacity = min(2, group.world_size) * ids.numel() + group.world_size  # The routing is uniform.
    routed = torch_ep.dispatch(x, ids, weights, group, capacity=capacity, headroom=headroom)
    torch_ep.rail_barrier(group)
    y = torch_ep.combine(routed.rows, routed.handle, group, weights=routed.weights, headroom=headroom)
    return [routed.rows.detach(), routed.counts, y.detach(), *torch.autograd.grad(y, (x, weights), layer.x)]


OPS = {"mega_moe": _moe, "mega_moe + backward": _moe_backward, "dispatch, barrier, combine + backward": _unfused_ops}


class Trial(NamedTuple):
    op: str
    headroom: int | tuple[int, ...]
    start: str
    held: int
    failure: str | None
    slowdown: float


class Launch(NamedTuple):
    op: str
    headroom: int | tuple[int, ...]
    kernel: str
    sms: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shape", choices=list(SHAPES), default="qwen3-30b", help="default: %(default)s")
    parser.add_argument("--held", type=int, nargs="+", metavar="SMS", help="default: 1, 2, 8, 64 and all but 4")
    parser.add_argument("--headroom", type=int, nargs="+", default=[0, 2, 8], metavar="SMS", help="default: 0, 2 and 8")
    parser.add_argument(
        "--ranks", type=int, choices=(1, 2, 4, 8), default=1, help="ranks that share the GPU and the work; default: 1"
    )


def main(args: argparse.Namespace) -> int:
    if obstacle := why_no_card():
        print(f"error: stress needs a GPU that the kernels can use: {obstacle}", file=sys.stderr)
        return 1
    if SHAPES[args.shape].tokens < args.ranks:
        print(f"error: {args.shape} has too few tokens to split among {args.ranks} ranks", file=sys.stderr)
        return 2
    card = Card()
    held = args.held or [count for count in (1, 2, 8, 64) if count < card.sms - 4] + [card.sms - 4]
    for option, values, least, most in (
        ("--held", held, 1, card.sms - 2),
        ("--headroom", args.headroom, 0, card.sms - 1),
    ):
        if not least <= min(values) <= max(values) <= most:
            print(f"error: {option} must be from {least} to {most} on this GPU, got {values}", file=sys.stderr)
            return 2

    trials, launches = run_trials(card, SHAPES[args.shape], args.ranks, args.headroom, held)
    print(f"{card.name}, {card.sms} SMs, {args.shape} on {args.ranks} rank(s)\n")
    print("Time as a multiple of the quiet time. A number means the same bits, while the SMs were still held.\n")
    print(table(_slowdowns(trials, card.sms)))
    print("\nThe control: one block per SM that headroom leaves, and a barrier among them.\n")
    print(table([_control(card, headroom, held) for headroom in args.headroom]))
    print("\nThe most SMs that one kernel ran on.\n")
    footprints = _footprints(launches, card.sms)
    print(table(footprints))
    failures = sum(trial.failure is not None for trial in trials) + sum(row["outcome"] != "ok" for row in footprints)
    print(f"\n{failures} failures" if failures else f"\nAll {len(trials)} trials passed.")
    return 1 if failures else 0


def run_trials(
    card: Card, shape: Shape, ranks: int, headrooms: Sequence[int | tuple[int, ...]], held: Sequence[int]
) -> tuple[list[Trial], list[Launch]]:
    """Every op at every headroom, beside every competitor. A headroom that is a tuple has one value per rank."""
    layer = random_layer(shape, card.device)
    trials, launches = [], []
    hold_sms(1, 0.0)  # Loading its kernel later would wait for the op that it is meant to interrupt.
    with ranks_on(card, ranks, shape._replace(tokens=shape.tokens // ranks)) as on_every_rank:

        def run(op: str, headroom: int | tuple[int, ...]) -> list[Tensor]:
            by_rank = headroom if isinstance(headroom, tuple) else (headroom,) * ranks
            results = on_every_rank(lambda group: OPS[op](layer.of_rank(group.rank, ranks), group, by_rank[group.rank]))
            return [tensor for tensors in results for tensor in tensors]

        for op in OPS:
            judge = _Judge(layer.x, partial(run, op, 0))
            for headroom in headrooms:
                progress(f"{op}, headroom {headroom}")
                with cuda.trace_sms() as traced:
                    run(op, headroom)
                launches += [Launch(op, headroom, kernel, int(used.sum())) for kernel, used in traced]
                replay = card.graph(partial(run, op, headroom))
                judge.replays(replay)  # Loading a kernel would wait for the competitor.
                for start in STARTS:
                    for count in held:
                        trials.append(Trial(op, headroom, start, count, *_trial(judge, replay, start, count, card.sms)))
    return trials, launches


class _Judge:
    """Compares with a quiet run at headroom 0. x changes sign each time, so nothing left over is right by accident."""

    def __init__(self, x: Tensor, run: Callable[[], list[Tensor]]) -> None:
        self._x = x
        self._expected = []
        for _ in range(2):
            x.neg_()
            self._expected.append(run())

    def replays(
        self, replay: Callable[[], list[Tensor]], once_launched: Callable[[], None] = lambda: None
    ) -> tuple[bool, float]:
        """Whether all replays gave the expected bits, and their median ms."""
        same, times = True, []
        for index in range(REPLAYS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._x.neg_()
            start.record()
            results = replay()
            end.record()
            if index == 0:
                once_launched()
            for result, expected in zip(results, self._expected[0], strict=True):
                same &= torch.equal(result.view(torch.int16), expected.view(torch.int16))
            self._expected.reverse()
            times.append(start.elapsed_time(end))
        return same, statistics.median(times)


def _trial(
    judge: _Judge, replay: Callable[[], list[Tensor]], start: str, held: int, sms: int
) -> tuple[str | None, float]:
    same_when_quiet, quiet_ms = judge.replays(replay)
    with Competitor(held, seconds=2 + 2 * REPLAYS * quiet_ms / 1000 * sms / (sms - held)) as competitor:

        def compete() -> None:
            competitor.launch()
            competitor.wait_until_holding()

        if start == "before":
            compete()
            same, ms = judge.replays(replay)
        else:
            same, ms = judge.replays(replay, compete)
        failure = "WRONG" if not (same and same_when_quiet) else None if competitor.holding else "WAITED"
    return failure, ms / quiet_ms


def _slowdowns(trials: Sequence[Trial], sms: int) -> list[Row]:
    rows: dict[object, Row] = {}
    for op, headroom, start, held, failure, slowdown in trials:
        row = rows.setdefault((op, headroom, start), {"op": op, "headroom": str(headroom), "competitor": start})
        row[f"{held} held"] = failure or slowdown
    aims = {f"{trial.held} held": SLACK * sms / (sms - trial.held) for trial in trials if trial.held <= sms // 2}
    return [*rows.values(), {"op": f"aim for mega_moe: {SLACK} * SMs / free SMs", **aims}]


def _control(card: Card, headroom: int, held: Sequence[int]) -> Row:
    def outcome() -> str:
        return "finishes" if grid_barrier_finishes(card.sms - headroom) else "stuck"

    row: Row = {"headroom": headroom, "0 held": outcome()}
    for count in held:
        with Competitor(count, seconds=2.0) as competitor:
            competitor.launch()
            competitor.wait_until_holding()
            row[f"{count} held"] = outcome()
    return row


def _footprints(launches: Sequence[Launch], sms: int) -> list[Row]:
    widest = {(launch.op, launch.headroom): launch for launch in sorted(launches, key=lambda launch: launch.sms)}
    rows: list[Row] = []
    for op, headroom in dict.fromkeys((launch.op, launch.headroom) for launch in launches):
        assert isinstance(headroom, int)
        _, _, kernel, used = widest[op, headroom]
        outcome = "ok" if 0 < used <= sms - headroom else "TOO MANY" if used else "NOT TRACED"
        rows.append({"op": op, "headroom": headroom, "kernel": kernel, "SMs": used, "outcome": outcome})
    return rows
