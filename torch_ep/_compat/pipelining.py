"""A hook around a pipeline's schedule, which torch 2.11 to 2.16 do not offer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from torch_ep._compat import TORCH, patches


class Call(NamedTuple):
    """One call of a schedule's `step` or `eval`."""

    stages: list[nn.Module]  # this rank's
    ranks: set[int]  # of all stages
    training: bool
    splits_backward: bool  # into the inputs' gradients and the parameters', as zero-bubble schedules do
    run: Callable[[], Any]


@functools.cache
def wrap_schedules(around: Callable[[Call], Any]) -> None:
    from torch.distributed.pipelining import stage
    from torch.distributed.pipelining.schedules import PipelineScheduleMulti, PipelineScheduleSingle

    for schedule in PipelineScheduleSingle, PipelineScheduleMulti:
        patches.wrap(schedule, "step", functools.partial(_step, around))
    if TORCH < (2, 13):
        patches.wrap(stage, "stage_backward_input", _keeping_the_graph)


def _keeping_the_graph(stock: Callable[..., Any], outputs: Any, *args: Any) -> Any:
    """Between a split backward's passes torch holds only nodes, which does not keep an `autograd.Function`'s alive."""
    with torch.enable_grad():
        owners = [output.view_as(output).grad_fn for output in outputs]
    gradients, groups = stock(outputs, *args)
    for group in groups:
        group["owners"] = owners
    return gradients, groups


def _step(around: Callable[[Call], Any], step: Callable[..., Any], schedule: Any, *args: Any, **kwargs: Any) -> Any:
    stages = schedule._stages if hasattr(schedule, "_stages") else [schedule._stage]
    actions = (action for row in (getattr(schedule, "pipeline_order", None) or {}).values() for action in row)
    call = Call(
        stages=[stage.submod for stage in stages],
        ranks=set(dist.get_process_group_ranks(stages[0].group or dist.group.WORLD)),
        training=schedule._has_backward and torch.is_grad_enabled(),
        splits_backward=any(action and action.computation_type.name == "BACKWARD_WEIGHT" for action in actions),
        run=lambda: step(schedule, *args, **kwargs),
    )
    return around(call)
