"""Adapters in the fused kernels, where tickets, rings and carried sums have the least room for error."""

from dataclasses import replace

import pytest
import torch

from tests.adapters._layers import check, make, step, verify
from tests.contract import _kit
from tests.contract._setups import over, phases
from tests.cuda._plans import launches_by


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
