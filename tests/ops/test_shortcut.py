"""A plain eager call goes past the dispatcher, and every other call goes through it."""

import contextlib
from unittest import mock

import numpy
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ep
from torch_ep._compat import dispatcher
from torch_ep.meta._mega_moe import TABLE
from torch_ep.ops import _mega_moe


class FunctionSpy(TorchFunctionMode):
    seen = ()

    def __torch_function__(self, op, types, args=(), kwargs=None):
        self.seen += (op,)
        return op(*args, **(kwargs or {}))


class DispatchSpy(TorchDispatchMode):
    seen = ()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen += (op,)
        return op(*args, **(kwargs or {}))


class Subclass(torch.Tensor):
    pass


@contextlib.contextmanager
def inference_with_grad():
    with torch.inference_mode(), torch.enable_grad():
        yield


def profile_of_all_threads():
    return torch.profiler.profile(experimental_config=torch.profiler._ExperimentalConfig(profile_all_threads=True))


STATES = [
    (contextlib.nullcontext, "autograd"),
    (torch.no_grad, "device"),
    (torch.inference_mode, "device"),
    (inference_with_grad, "device"),
    (torch._C._AutoDispatchBelowAutograd, "device"),
    (lambda: torch.autocast("cpu"), None),
    (torch.profiler.profile, None),
    (profile_of_all_threads, None),
    (FunctionSpy, None),
    (DispatchSpy, None),
]


@pytest.mark.parametrize(("state", "kernel"), STATES)
def test_the_kernel_follows_the_state_of_the_thread(state, kernel):
    plain, trained = torch.ones(2), torch.nn.Parameter(torch.ones(2))
    with state():
        assert dispatcher.kernel_for((plain, [plain, trained], None, 1, 1.0, True, "")) == kernel
        assert dispatcher.kernel_for((plain, (plain,))) == (kernel and "device")


def traced(function):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript tracer")
    return lambda x: torch.jit.trace(function, x, check_trace=False)


@pytest.mark.parametrize("transform", [torch.func.vmap, torch.func.functionalize, traced])
def test_a_transform_needs_the_dispatcher(transform):
    plain, kernels = torch.ones(2), []
    transform(lambda x: kernels.append(dispatcher.kernel_for((plain,))) or x + 1)(plain)
    assert kernels == [None]


def test_arguments_that_need_the_dispatcher():
    plain = torch.ones(2)
    tensors = plain.to("meta"), plain._neg_view(), plain.as_subclass(Subclass), torch._efficientzerotensor(2)
    tensors += tuple(each[1:] for each in tensors)  # With an offset, even those with no memory have an address.
    escaped = []
    torch.func.grad(lambda wrapped: (escaped.append(wrapped * 1), wrapped.sum())[1])(plain)
    for argument in *tensors, *escaped, plain.to_sparse(), numpy.int64(2), numpy.float64(2):
        assert dispatcher.kernel_for((plain, argument)) is None
        assert dispatcher.kernel_for((plain, [argument])) is None


def test_weights_that_are_copied_on_write_stay_shared(routing, experts):
    lazy = [torch._lazy_clone(each.detach()) for each in experts]
    torch_ep.mega_moe(*routing(5), *lazy)
    assert all(map(torch._C._is_cow_tensor, lazy))


@pytest.mark.parametrize("state", [state for state, _ in STATES])
def test_either_way_gives_the_same_outputs_and_gradients(group, routing, experts, state):
    x, ids, weights = routing(5)

    def step():
        with state():
            routed = torch_ep.dispatch(x, ids, weights, group)
            y = torch_ep.combine(routed.rows, routed.handle, group, weights=routed.weights)
            y = torch_ep.mega_moe(y, ids, weights, *experts, group, activation=torch_ep.SwiGLU(alpha=2, limit=1))
        return y, y.requires_grad and torch.autograd.grad(y.sum(), [x, weights, *experts])

    with mock.patch.object(dispatcher, "kernel_for", lambda _: None):
        wanted = step()
    assert_close(step(), wanted, rtol=0, atol=0)


def test_a_plain_forward_never_enters_the_dispatcher(group, routing, experts):
    x, ids, weights = routing(5)
    with mock.patch.object(torch._ops.OpOverload, "__call__", side_effect=AssertionError):
        routed = torch_ep.dispatch(x, ids, weights, group, capacity=10)
        y = torch_ep.combine(routed.rows, routed.handle, group)
        y = torch_ep.mega_moe(y, ids, weights, *experts, group)
    y.sum().backward()
    assert x.grad.any()


@pytest.mark.parametrize("spy", [FunctionSpy, DispatchSpy])
def test_a_mode_sees_the_op(routing, experts, spy):
    inputs = routing(5)
    with spy() as mode:
        torch_ep.mega_moe(*inputs, *experts)
    assert torch.ops.ep.mega_moe.default in mode.seen


@pytest.mark.parametrize("profile", [torch.profiler.profile, profile_of_all_threads])
def test_a_profile_shows_the_op(routing, experts, profile):
    inputs = routing(5)
    with profile() as trace:
        torch_ep.mega_moe(*inputs, *experts)
    assert "ep::mega_moe" in {event.name for event in trace.events()}


def test_inference_tensors_need_no_inference_mode(routing, experts):
    x, ids, weights = routing(5)
    wanted = torch_ep.mega_moe(x, ids, weights, *experts).detach()
    with torch.inference_mode():
        inputs = x.clone(), ids.clone(), weights.clone(), *(torch.nn.Parameter(each.clone()) for each in experts)
    y = torch_ep.mega_moe(*inputs)
    assert torch.equal(y, wanted)
    assert not y.requires_grad


def test_a_freed_handle_is_refused(group, routing):
    routed = torch_ep.dispatch(*routing(5), group)
    routed.handle[1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="it was freed"):
        torch_ep.combine(routed.rows, routed.handle, group)


def test_every_argument_takes_its_place_in_the_table():
    names = ["x", "expert_ids", "expert_weights", "gate_up", "up", "down", "gate_up_bias", "down_bias"]
    names += [f"{matrix}_scales" for matrix in ("gate_up", "up", "down")]
    names += [f"{matrix}_lora_{factor}" for matrix in ("gate_up", "down") for factor in "ab"]
    given = {name: torch.ones(1, 1) for name in names}
    gate, up, down = (torch_ep.Quantized(given[name], given[f"{name}_scales"]) for name in ("gate_up", "up", "down"))
    settings = {"headroom": 3, "saved_rows": 1, "interleaved": True, "fp8_activations": False, "tag": 5}
    with mock.patch.object(_mega_moe, "mega_moe", return_value=(None, None)) as op:
        torch_ep.mega_moe(
            *(given[name] for name in names[:3]),
            (gate, up),
            down,
            activation=torch_ep.SwiGLU(alpha=6.0, limit=7.0, up_offset=8.0),
            gate_up_bias=given["gate_up_bias"],
            down_bias=given["down_bias"],
            gate_up_lora=torch_ep.LoRA(given["gate_up_lora_a"], given["gate_up_lora_b"], 9.0),
            down_lora=torch_ep.LoRA(given["down_lora_a"], given["down_lora_b"], 10.0),
            **settings,
        )
    passed = TABLE.record(*op.call_args.args)._asdict()
    assert {name: passed.pop(name).data_ptr() for name in names} == {name: given[name].data_ptr() for name in names}
    settings |= {"activation": "swiglu", "alpha": 6.0, "limit": 7.0, "up_offset": 8.0}
    settings |= {"gate_up_lora_scale": 9.0, "down_lora_scale": 10.0, "group": None, "anchor": None, "serial": 0}
    assert passed == settings
