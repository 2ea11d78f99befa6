import pytest
import torch

import torch_ep


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def group():
    """One rank on the CPU, with H = 16, E = 4 and K = 2."""
    with torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=16, max_tokens=512, device="cpu", name="g") as group:
        yield group


@pytest.fixture
def routing():
    """Makes x, ids (some -1, some repeated) and weights for `group`."""

    def make(tokens, dtype=torch.float32):
        x = torch.randn(tokens, 16, dtype=dtype, requires_grad=True)
        return x, torch.randint(-1, 4, (tokens, 2)), torch.rand(tokens, 2, requires_grad=True)

    return make


@pytest.fixture
def experts():
    """gate_up and down for `group`, with I = 24."""
    return (torch.randn(4, 48, 16) / 4).requires_grad_(), (torch.randn(4, 16, 24) / 4).requires_grad_()


@pytest.fixture
def trace():
    """Calls a function. Returns its result, and the collectives that ran, each with the length of its first tensor."""

    def run(function, *args):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
            result = function(*args)
        calls = []
        for event in sorted(profile.events(), key=lambda event: event.time_range.start):
            if event.name.startswith("ep::") and event.name != "ep::_take_counts":
                calls.append(f"{event.name[4:]} {event.input_shapes[0][0]}")
            elif event.name == "c10d::allreduce_":
                calls.append("all_reduce")
        return result, calls

    return run
