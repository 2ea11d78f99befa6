"""`python -m torch_ep bench`."""

import argparse
import gc
import json
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_ep.cli._bench import copies, latency, links, memory, one_rank, several_ranks, whole_model
from torch_ep.cli._card import Card, why_no_card
from torch_ep.cli._layers import SHAPES
from torch_ep.cli._output import Row, progress, table


class Section(NamedTuple):
    measure: Callable[..., Iterator[Row]]  # Takes the card, and a shape's name if the section has `shapes`.
    title: str
    shapes: tuple[str, ...] = ()
    needs_gpu: bool = True


TRAINING_SHAPES = tuple(name for name in SHAPES if not name.endswith("decode"))
TWO_SHAPES = ("deepseek-v3/8", "qwen3-30b")
SECTIONS = {
    "forward": Section(one_rank.forward, "One rank; torch_ep and stock compiled from CUDA graphs", tuple(SHAPES)),
    "quantized": Section(one_rank.quantized, "Forward with FP8 and MXFP4 experts, beside bfloat16", tuple(SHAPES)),
    "training": Section(one_rank.training, "Forward + backward on one rank; MiB kept, without x", TRAINING_SHAPES),
    "routing": Section(one_rank.routing, "Forward on one rank, with a trained model's routing and shape"),
    "ranks": Section(several_ranks.ranks, "8 ranks phase by phase, and one rank with all their work", TWO_SHAPES),
    "skew": Section(several_ranks.skew, "The busiest of 8 ranks, with real routing at DeepSeek-V3's H and I"),
    "copies": Section(copies.copies, "Rows that dispatch writes and combine reads, at deepseek-v3/8 on one rank"),
    "latency": Section(latency.latency, "Fixed costs"),
    "scaling": Section(one_rank.scaling, "Ten times the tokens, as a multiple of the time and memory", TWO_SHAPES),
    "memory": Section(memory.memory, "Per rank for DeepSeek-V3 at T=4096, when every token goes to one rank"),
    "transformers": Section(whole_model.steps, "Hugging Face Qwen3-30B cut to 4 layers, with random weights"),
    "links": Section(lambda card: links.model(), links.TITLE, needs_gpu=False),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for option, names in (("--only", list(SECTIONS)), ("--shapes", list(SHAPES))):
        parser.add_argument(
            option, nargs="+", choices=names, default=names, metavar="NAME", help=f"some of: {', '.join(names)}"
        )
    parser.add_argument(
        "--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or to stdout in place of the tables"
    )


def main(args: argparse.Namespace) -> int:
    obstacle = why_no_card()
    card = None if obstacle else Card()
    report: dict[str, Any] = {"gpu": card and card.name, "torch": torch.__version__, "sections": {}, "errors": {}}
    sections = {name: SECTIONS[name] for name in args.only if card or not SECTIONS[name].needs_gpu}
    if left_out := [name for name in args.only if name not in sections]:
        report["errors"][", ".join(left_out)] = f"not run, for want of a GPU that the kernels can use: {obstacle}"
    if card and args.json != "-":
        print(f"{card.name}, {card.sms} SMs, torch {torch.__version__}, bfloat16, headroom 0\n")

    one_rank.stock_ms.clear()
    _save(report, args.json)
    for name, section in sections.items():
        rows = report["sections"][name] = []
        for case in [(shape,) for shape in section.shapes if shape in args.shapes] if section.shapes else [()]:
            label = " ".join((name, *case))
            progress(label)
            try:
                for row in section.measure(card, *case):
                    rows.append(row)
            except Exception as error:
                traceback.print_exc()
                report["errors"][label] = f"{type(error).__name__}: {error}"
            _save(report, args.json)
            gc.collect()
        if rows and args.json != "-":
            print(f"## {name}\n{section.title}\n\n{table(rows)}\n", flush=True)

    if args.json == "-":
        print(json.dumps(report, indent=1))
    for label, message in report["errors"].items():
        print(f"error: {label}: {message}", file=sys.stderr)
    return 1 if report["errors"] else 0


def _save(report: dict[str, Any], path: str | None) -> None:
    if path not in (None, "-"):
        Path(str(path)).write_text(json.dumps(report, indent=1) + "\n")
