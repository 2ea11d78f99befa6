"""Picks a command. Each is a module `_<name>` with `add_arguments(parser)` and `main(args) -> int`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = {
    "demo": "train a small mixture-of-experts model on several ranks",
    "doctor": "report versions, GPUs, topology and the back end, and run a self-test",
    "bench": "time the kernels beside stock PyTorch",
    "stress": "run the ops while a competing kernel holds SMs",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="python -m torch_ep", description="Expert parallelism as PyTorch ops.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # The others' imports would only cost time.
            module = importlib.import_module(f"torch_ep.cli._{name}")
            module.add_arguments(command)
            command.set_defaults(main=module.main)
    args = parser.parse_args(argv)
    return args.main(args)
