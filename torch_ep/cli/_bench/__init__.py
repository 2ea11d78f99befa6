"""`python -m torch_ep bench`."""

import argparse
import contextlib
import gc
import io
import json
import math
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torch_ep.cli import _launcher
from torch_ep.cli._bench import (
    adapters,
    compiling,
    copies,
    job,
    latency,
    links,
    memory,
    micro_batches,
    nvlink,
    one_rank,
    paced,
    several_ranks,
    skew,
    warm_up,
    whole_model,
)
from torch_ep.cli._bench.lineup import PEERS, STOCK, Lineup
from torch_ep.cli._card import Card, Reading, why_no_card
from torch_ep.cli._layers import SHAPES
from torch_ep.cli._output import Row, progress, table


class Section(NamedTuple):
    measure: Callable[..., Iterator[Row]]  # Takes the card, and a shape's name if the section has `shapes`.
    title: str
    shapes: tuple[str, ...] = ()
    needs_gpu: bool = True
    rivals: bool = False  # whether `measure` takes the run's `Lineup` last
    launched: bool = False  # whether it runs on the several ranks of a launcher, and not in a process alone


TRAINING_SHAPES = tuple(name for name in SHAPES if SHAPES[name].tokens > one_rank.FEW_TOKENS)
TWO_SHAPES = ("deepseek-v3/8", "qwen3-30b")
SECTIONS = {
    "forward": Section(one_rank.forward, "One rank; all but eager from CUDA graphs", tuple(SHAPES), rivals=True),
    "quantized": Section(one_rank.quantized, "Forward with FP8 and MXFP4 experts", tuple(SHAPES), rivals=True),
    "training": Section(one_rank.training, "Forward + backward; MiB kept, without x", TRAINING_SHAPES, rivals=True),
    "micro-batches": Section(
        micro_batches.micro_batches, "A split backward, and micro-batches that add up in float32", TWO_SHAPES
    ),
    "adapters": Section(adapters.adapters, adapters.TITLE, TWO_SHAPES, rivals=True),
    "routing": Section(one_rank.routing, "Forward on one rank, with a trained model's routing and shape", rivals=True),
    "ranks": Section(several_ranks.ranks, "8 ranks phase by phase, and one rank with all their work", TWO_SHAPES),
    "skew": Section(skew.skew, "Forward + backward on 8 ranks, by the slowest rank of each stage", TWO_SHAPES),
    "skew-links": Section(skew.over_links, "The same in a SCALE MODEL of NVLink, each rank timed in turn", TWO_SHAPES),
    "skew-decode": Section(skew.decoding, "What balancing costs a decoding step on 8 ranks", TWO_SHAPES),
    "nvlink": Section(nvlink.nvlink, nvlink.TITLE),
    "paced-rail": Section(paced.paced_rail, paced.TITLE),
    "copies": Section(copies.copies, "Rows that dispatch writes and combine reads, at deepseek-v3/8 on one rank"),
    "latency": Section(latency.latency, "The host's time for an eager call, at Qwen3-30B's sizes"),
    "barrier": Section(latency.barrier, "A barrier among ranks as streams, from CUDA graphs"),
    "compiling": Section(lambda card: compiling.seconds(), compiling.TITLE, needs_gpu=False),
    "scaling": Section(one_rank.scaling, "Ten times the tokens, as a multiple of the time and memory", TWO_SHAPES),
    "memory": Section(memory.memory, "Per rank for DeepSeek-V3 at T=4096, when every token goes to one rank"),
    "transformers": Section(whole_model.steps, "Hugging Face Qwen3-30B cut to 4 layers, with random weights"),
    "links": Section(lambda card: links.model(), links.TITLE, needs_gpu=False),
    "job": Section(job.job, job.TITLE, job.NAMES, rivals=True, launched=True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for option, names, default in (("--only", SECTIONS, _sections_here()), ("--shapes", SHAPES, list(SHAPES))):
        parser.add_argument(
            option, nargs="+", choices=list(names), default=default, metavar="NAME", help=f"some of: {', '.join(names)}"
        )
    stock = [name.replace(" ", "-") for name in STOCK]
    parser.add_argument(
        "--contenders",
        nargs="*",
        choices=stock,
        default=stock,
        metavar="NAME",
        help=f"what to time beside torch_ep; some or none of: {', '.join(stock)}",
    )
    parser.add_argument("--peers", action="store_true", help=f"also time those installed of {', '.join(PEERS)}")
    parser.add_argument(
        "--seconds", type=_positive, default=1.0, help="how long a contender settles, and is then timed; default: 1"
    )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or to stdout in place of the tables"
    )


def _positive(text: str) -> float:
    if not 0 < (seconds := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text}")
    return seconds


def _is_launched() -> bool:
    return (_launcher.launched_ranks() or 1) > 1


def _sections_here() -> list[str]:
    return [name for name, section in SECTIONS.items() if section.launched == _is_launched()]


def main(args: argparse.Namespace) -> int:
    if misplaced := [name for name in args.only if name not in _sections_here()]:
        cure = "needs a GPU to itself: run it without a launcher" if _is_launched() else "needs ranks: use torchrun"
        print(f"error: the section {misplaced[0]} {cure}", file=sys.stderr)
        return 2
    if not _is_launched():
        return _run(args)
    _launcher.join()
    if dist.get_rank():
        args.json = None
    with contextlib.redirect_stdout(io.StringIO() if dist.get_rank() else sys.stdout):
        status = _run(args)
    dist.destroy_process_group()
    return status


def _run(args: argparse.Namespace) -> int:
    obstacle = why_no_card()
    card = None if obstacle else Card(args.seconds)
    lineup = Lineup((name.replace("-", " ") for name in args.contenders), args.peers)
    report: dict[str, Any] = {"gpu": card and card.name, "torch": torch.__version__, "seconds": args.seconds}
    report |= {"sections": {}, "readings": {}, "errors": {}}
    names = [name for name in dict.fromkeys(args.only) if card or not SECTIONS[name].needs_gpu]
    if left_out := [name for name in args.only if name not in names]:
        report["errors"][", ".join(left_out)] = f"not run, for want of a GPU that the kernels can use: {obstacle}"
    shapes = {name: [shape for shape in SECTIONS[name].shapes if shape in args.shapes] for name in names}
    _save(report, args.json)
    if card:
        if args.json != "-":
            print(f"{card.name}, {card.sms} SMs, torch {torch.__version__}, bfloat16, headroom 0\n")
        cases = [(name, SHAPES[shape]) for name in names for shape in shapes[name] if not SECTIONS[name].launched]
        jobs = [each for case in cases for each in warm_up.jobs(*case, lineup)]
        warm_up.compile_side_by_side(card, jobs)

    for name in names:
        rows, readings = (report[part].setdefault(name, []) for part in ("sections", "readings"))
        for case in [(shape,) for shape in shapes[name]] if SECTIONS[name].shapes else [()]:
            _measure(report, name, case, card, lineup)
            _save(report, args.json)
            gc.collect()
        if rows and args.json != "-":
            print(f"## {name}\n{SECTIONS[name].title}\n\n{table(rows)}\n", flush=True)
            if readings:
                print(f"{table(_by_case(readings))}\n", flush=True)

    if args.json == "-":
        print(json.dumps(report, indent=1))
    for label, message in report["errors"].items():
        print(f"error: {label}: {message}", file=sys.stderr)
    return 1 if report["errors"] else 0


def _measure(report: dict[str, Any], name: str, case: tuple[str, ...], card: Card | None, lineup: Lineup) -> None:
    """Adds one shape of a section to the report, or all of a section that takes none."""
    section, label = SECTIONS[name], " ".join((name, *case))
    progress(label)
    try:
        for row in section.measure(card, *case, *([lineup] if section.rivals else [])):
            report["sections"][name].append(row)
    except Exception as error:
        if section.launched:  # Its peers are inside a collective, and the launcher ends them when this rank ends.
            raise
        traceback.print_exc()
        report["errors"][label] = f"{type(error).__name__}: {error}"
    report["errors"] |= {f"{label}, {peer}": message for peer, message in lineup.failures.items()}
    lineup.failures.clear()
    while card and card.readings:
        reading = card.readings.pop(0)
        report["readings"][name].append(reading._asdict() | {"case": " ".join((*case, reading.case)).strip()})


def _by_case(readings: list[dict[str, Any]]) -> list[Row]:
    rows: dict[str, Row] = {}
    for case, contender, mhz, watts in (Reading(**reading) for reading in readings):
        rows.setdefault(case, {"clock and power": case})[contender] = f"{mhz} MHz, {watts} W"
    return list(rows.values())


def _save(report: dict[str, Any], path: str | None) -> None:
    if path not in (None, "-"):
        Path(str(path)).write_text(json.dumps(report, indent=1) + "\n")
