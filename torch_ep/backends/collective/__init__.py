"""The collective back end: `torch.distributed` collectives and library GEMMs, for any device, dtype and topology."""

from torch_ep.backends.collective._backend import alone, create
from torch_ep.backends.collective._wire import Network

__all__ = ["Network", "alone", "create"]
