"""The collective back end: `torch.distributed` collectives and library GEMMs, for any device and dtype."""

from torch_ep.backends.collective._backend import Collective, alone, judge
from torch_ep.backends.collective._peers import Peers, Problem, connect
from torch_ep.backends.collective._wire import Faulted, Network

__all__ = ["Collective", "Faulted", "Network", "Peers", "Problem", "alone", "connect", "judge"]
