"""Adapters in the fused kernels, where tickets, rings and carried sums have the least room for error."""

from dataclasses import replace

import pytest
import torch

from tests.adapters._layers import Case, check, make, step, verify
from tests.contract import _kit
from tests.contract._setups import over, phases
from tests.cuda._plans import backward_plan, launches_by, layer_of
from torch_ep.backends.cuda.topology import Topology


@over(phases(1))
def test_an_expert_with_three_backward_windows_carries_the_sums_of_every_gradient(on):
    layer = make(on, "plain", [4100], experts=2, biases=True)
    ids = torch.zeros_like(layer.problem.ids[0])
    ids[::100, 1] = 1
    verify(on, replace(layer, problem=layer.problem.routed([ids])), frozen=[()], saved_rows=3000)


def _on_few_sms(rank, setup, layer, sms):
    tensors, options = layer.local(rank, setup.device), layer.problem.options | {"saved_rows": 100}
    headroom = torch.cuda.get_device_properties(0).multi_processor_count - sms
    with setup.group(layer.problem) as group:
        narrow = step(group, tensors, headroom=headroom, **options)
        launches = launches_by(group, ("forward", "backward"))
        wide = step(group, tensors, headroom=0, **options)
        group.check()
    rings = [max(each.params["pass"]["ring_windows"], each.params.get("activation_windows", 0)) for each in launches]
    assert [each.blocks for each in launches] == [sms] * 2 and 2 * max(rings) < len(tensors["down_b"]), rings
    return _kit.to_cpu(narrow), _kit.to_cpu(wide)


@over(phases(1))
@pytest.mark.parametrize(("sms", "experts"), [(1, 128), (2, 248)])
@pytest.mark.parametrize("case", ["plain", "fp8", "mxfp4"])
def test_on_one_or_two_sms_every_ring_wraps_twice_and_no_bit_changes(on, case, sms, experts):
    layer = make(on, case, [4 * experts], experts=experts)
    ((narrow, wide),) = on(_on_few_sms, layer, sms)
    check(on, layer, [narrow])
    _kit.assert_same_bits(narrow, wide)


@over(phases(1))
@pytest.mark.parametrize("format", ["", "fp8"])
def test_factors_that_take_several_stages_sweeps_and_tasks(on, format):
    """Each of those ends short, and the two terms of a narrowing task differ in their slices."""
    verify(on, make(on, Case((40, 9), format), [150], experts=2, hidden=1168, inner=272))


def test_the_backward_of_qwen3_30b_keeps_its_rings_small():
    plan = backward_plan(Topology(), layer_of(128, 2048, 768, ranks=(16, 16)), 8192, 8, trained=False, saved_all=True)
    assert sum(size for name, size in plan.buffers.items() if "ring" in name) < 450 * 2**20
    assert plan.buffers["carries"] < 2**20
