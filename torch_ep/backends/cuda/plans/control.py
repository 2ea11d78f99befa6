"""The plans that move no rows."""

from torch_ep.backends.cuda.plans import steps
from torch_ep.backends.cuda.plans.plan import named
from torch_ep.backends.cuda.plans.steps import TOKENS, Direct, Output, Tokens
from torch_ep.backends.cuda.runtime.structs import C


def meet(way: Direct) -> None:
    way.meet()


def barrier(way: Direct) -> None:
    """One bare barrier of the domain."""
    way.builder.barrier()


def refuse_tokens(way: Direct) -> None:
    way.builder.refuse(C.kTokens, TOKENS, way.builder.topology.max_tokens)


def stop(way: Direct) -> None:
    """For a fault that only the host knows. The kernels just need to hear that there is one."""
    way.builder.refuse(C.kStalled)


def spoil(way: Direct) -> None:
    steps.finish(way.builder, Tokens(0, 0, 0), None, [Output(named("output"), named("size"))])
