"""Faults, refusals, host syncs and memory, in calls with adapters. `test_values` has the promises about bits."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ep
from tests.adapters._layers import PARTS, Case, backward, check, forward, leaves_of, loras, make, step
from tests.contract._kit import assert_same_bits, caught, to_cpu
from tests.contract._setups import across, cpu_threads, host_barrier, over, phases, streams
from tests.quantized._layers import MATRICES
from torch_ep.testing import capture

CPU = cpu_threads(1)[0]


def _bad_id(rank, setup, layer):
    mine = layer.local(rank, setup.device)
    with setup.group(layer.problem, on_fault="defer") as group:
        spoilt = to_cpu(step(group, mine | {"ids": mine["ids"] + 100 * rank}))
        error = caught(group, lambda: None)
        group.reset()
        return error, spoilt, to_cpu(step(group, mine))


@across(cpu_threads(2) + phases(2))
def test_a_fault_spoils_every_gradient_and_reset_cures_it(on):
    layer = make(on)
    errors, spoilt, results = zip(*on(_bad_id, layer), strict=True)
    assert isinstance(errors[1], torch_ep.RoutingError) and isinstance(errors[0], torch_ep.Error)
    assert all(each[key].isnan().all() for each in spoilt for key in ("y", "x", "weights", *PARTS))
    check(on, layer, results)


def _changed_in_place(rank, setup, first, second):
    tensors, new = first.local(rank, setup.device), second.local(rank, setup.device)
    with setup.group(first.problem) as group:
        earlier = step(group, tensors)
        kept = {key: value.clone() for key, value in earlier.items()}
        for key in PARTS:
            tensors[key].data.copy_(new[key])  # which leaves the address and the version as they were
        later = step(group, tensors)
        assert_same_bits(later, step(group, tensors | {key: new[key] for key in PARTS}))
        assert_same_bits(earlier, kept)
        assert not torch.equal(later["y"], earlier["y"])
        group.check()


@over(cpu_threads(2) + phases(2))
@pytest.mark.parametrize("case", ["plain", "fp8"])
def test_adapters_are_read_on_each_call_and_results_outlive_the_next(on, case):
    on(_changed_in_place, make(on, case), make(on, case, seed=1))


def _idle(rank, setup, layer):
    tensors = layer.local(rank, setup.device)
    with setup.group(layer.problem) as group:
        step(group, tensors)  # which leaves its gradients in the memory that the next call gets
        result = step(group, tensors | {"ids": tensors["ids"].clamp(max=0)})
        group.check()
    return to_cpu(result)


@over(cpu_threads(2) + phases(2))
def test_the_adapters_of_experts_without_rows_get_zeros(on):
    results = on(_idle, make(on))
    for key in PARTS:
        busy, *idle = torch.cat([result[key] for result in results])
        assert busy.any() and not torch.stack(idle).any(), key


class Largest(TorchDispatchMode):
    """The most elements that one of torch's ops has written, also from inside torch_ep's."""

    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "ep":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        out = op(*args, **kwargs or {})
        if torch.is_tensor(out) and not op.is_view:
            self.elements = max(self.elements, out.numel())
        return out


def test_no_merged_matrix_and_no_full_size_gradient_is_formed():
    tensors = make(CPU, Case((8, 8)), [4], experts=2).local(0, "cpu")
    with Largest() as frozen:
        step(None, tensors)
    with Largest() as trained:
        step(None, tensors, frozen=())
    assert 0 < frozen.elements < tensors["down"][0].numel() < trained.elements


def _on_the_device_alone(rank, setup, layers):
    inputs = [each.local(rank, setup.device) for each in layers]
    static = {key: value.clone() for key, value in inputs[0].items()}
    with setup.group(layers[0].problem) as group:
        eager = [step(group, each) for each in inputs]
        if setup.how == "phases":
            host_barrier()  # The mode is the whole process's.
            torch.cuda.set_sync_debug_mode("error")
            step(group, static)
            host_barrier()
            torch.cuda.set_sync_debug_mode("default")
        replay = capture(lambda: step(group, static))
        for turn in 1, 0, 0, 1:
            for key, value in inputs[turn].items():
                static[key].copy_(value)
            assert_same_bits(replay(), eager[turn])
        group.check()


@across(phases(1, 4) + streams(2))
def test_a_step_never_syncs_and_replays_from_a_graph(on):
    try:
        on(_on_the_device_alone, [make(on, seed=seed) for seed in range(2)])
    finally:
        torch.cuda.set_sync_debug_mode("default")


@over(cpu_threads(1) + phases(1))
def test_an_adapter_that_changes_before_backward_is_refused(on):
    leaves = leaves_of(make(on).local(0, on.device), MATRICES)
    y = forward(None, leaves)
    leaves["down_a"].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward(y, leaves)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, b: (a, b), TypeError, r"down_lora must be a torch_ep.LoRA\(a, b, scale\), got tuple"),
        (lambda a, b: torch_ep.LoRA(a, None), TypeError, "down_lora.b must be of type Tensor, got NoneType"),
        (lambda a, b: torch_ep.LoRA(a[0], b), ValueError, r"down_lora.a must be \[L, r, I\], got \[16, 96\]"),
        (lambda a, b: torch_ep.LoRA(a[:4], b), ValueError, r"down_lora.a must be \[L, r, I\] = \[8, 16, 96\]"),
        (lambda a, b: torch_ep.LoRA(a, b.mT), ValueError, r"down_lora.b must be \[L, H, r\] = \[8, 160, 16\]"),
        (lambda a, b: torch_ep.LoRA(a[:, :0], b[..., :0]), ValueError, "must be from 1 to 128, got 0"),
        (lambda a, b: torch_ep.LoRA(a.repeat(1, 9, 1), b.repeat(1, 1, 9)), ValueError, "from 1 to 128, got 144"),
        (lambda a, b: torch_ep.LoRA(a.half(), b), TypeError, "down_lora.a must be torch.float32, got torch.float16"),
        (lambda a, b: torch_ep.LoRA(a, b, math.nan), ValueError, "down_lora.scale must be finite in float32, got nan"),
        (lambda a, b: torch_ep.LoRA(a, b, torch.ones(())), TypeError, "scale must be of type float, got Tensor"),
    ],
)
def test_a_bad_adapter_is_refused_by_name(change, error, message):
    tensors = make(CPU).local(0, "cpu")
    given = [tensors[key] for key in ("x", "ids", "weights", "gate_up", "down")]
    with pytest.raises(error, match=message):
        torch_ep.mega_moe(*given, down_lora=change(*loras(tensors)["down_lora"][:2]))
