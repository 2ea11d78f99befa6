"""Who is timed beside torch_ep in one run."""

import contextlib
import traceback
from collections.abc import Iterable, Iterator
from importlib.util import find_spec

from torch_ep.cli._output import progress

STOCK = ("bare bmm", "stock eager", "stock compiled")
PEERS = {"SonicMoE": "sonicmoe", "DeepGEMM": "deep_gemm", "Humming": "humming"}  # and the module of each


class Lineup:
    def __init__(self, stock: Iterable[str], peers: bool) -> None:
        self._names = set(stock)
        self.stock_ms: dict[str, float] = {}  # by shape: stock compiled's forward, so that it is timed once
        self.failures: dict[str, str] = {}  # by peer
        for name, module in PEERS.items() if peers else ():
            if find_spec(module):
                self._names.add(name)
            else:
                progress(f"{name} is left out, because {module} is not installed")

    def __contains__(self, name: str) -> bool:
        return name in self._names

    @contextlib.contextmanager
    def trying(self, peer: str) -> Iterator[None]:
        """A peer that cannot run a shape, or gets it wrong, loses its own figure and nobody else's."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures[peer] = f"{type(error).__name__}: {error}"
