"""A failed step raises on every rank, reaches neither weights nor optimizer state, and can be got over."""

import copy
import gc
import io
import time

import pytest
import torch

import torch_ep
from tests.training import _model as m

CULPRIT = 3


def bad_id(model):
    return model.blocks[1].experts.register_forward_pre_hook(lambda _, args: (args[0], args[1] * 0 + 99, args[2]))


def too_many_tokens(model):
    return model.register_forward_pre_hook(lambda _, args: tuple(torch.cat([arg] * 3) for arg in args))


def late_in_backward(model):
    def delay(module, args, output):
        output.register_hook(lambda grad: time.sleep(6))

    return model.blocks[0].experts.register_forward_hook(delay)


FAULTS = {
    "routing": (bad_id, torch_ep.RoutingError, "rank 3 passed expert id 99"),
    "tokens": (too_many_tokens, torch_ep.CapacityError, "rank 3 passed 48 tokens"),
    "timeout": (late_in_backward, torch_ep.PeerTimeoutError, "rank 3 did not reach"),
}


def run(rank, device, shape, fault, how):
    """Weights after steps 0 and 2. With a fault, step 1 fails in between."""
    model = m.Model()
    with m.spread(model, device, shape, timeout=4 if fault == "timeout" else 120) as group:
        optimizer = torch.optim.AdamW(model.parameters())

        def step(seed):
            def closure():
                model(*m.batch(seed * m.RANKS + rank, 16, device)).backward()
                torch_ep.clip_grad_norm_(model.parameters(), 1.0)

            if how == "closure":
                optimizer.step(closure)
            elif how == "keyword closure":
                optimizer.step(closure=closure)
            else:
                closure()
                optimizer.step()
            optimizer.zero_grad()

        step(0)
        if fault:
            cause, error, message = FAULTS[fault]
            hook = cause(model) if rank == CULPRIT else None
            with pytest.raises(error, match=message):
                step(1)
            if hook:
                hook.remove()
            with pytest.raises(error, match=message):  # until reset
                optimizer.step()
            if rank == 0:  # another model's optimizer is no collective
                torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
            group.reset()
        step(2)
        assert {int(state["step"]) for state in optimizer.state.values()} == {2}
        return m.weights(model)


def recover(rank, device, shape, fault, how):
    undisturbed = run(rank, device, shape, None, how)  # first, so that a short timeout does not span a compile
    torch.testing.assert_close(run(rank, device, shape, fault, how), undisturbed, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "fault"),
    [((1, 1, 4), "tokens"), ((1, 2, 2), "routing"), ((2, 1, 2), "routing"), ((2, 1, 2), "timeout")],
    ids=str,
)
@pytest.mark.parametrize("device", m.DEVICES)
def test_training_goes_on_as_if_the_failed_step_had_not_been(ranks, device, shape, fault):
    m.on_ranks(ranks, recover, device, shape, fault, "step")


@pytest.mark.parametrize("how", ["closure", "keyword closure"])
def test_a_fault_inside_the_optimizers_closure(ranks, how):
    m.on_ranks(ranks, recover, "cpu", (1, 2, 2), "routing", how)


def still_guarded(rank, device, how):
    model = m.Model()
    root = torch.nn.ModuleList(model.blocks) if how == "passing wrapper" else model
    with m.spread(root, device, (2, 1, 2), fsdp=False) as group:
        if how == "copy":
            model = copy.deepcopy(copy.deepcopy(model))
        del root
        gc.collect()
        if rank == CULPRIT:
            bad_id(model)
        model(*m.batch(rank, 8, device)).backward()
        if how == "closed":  # Ranks 0 and 1 have no fault of their own.
            group.close()
        for part in model.blocks[1].experts, model.blocks[0].dense:
            with pytest.raises(torch_ep.RoutingError, match="rank 3"):
                m.sgd(part.parameters()).step()
        assert all(parameter.grad is None for parameter in model.blocks.parameters())


@pytest.mark.parametrize("how", ["copy", "passing wrapper", "closed"])
def test_the_guard_follows_the_experts(ranks, how):
    m.on_ranks(ranks, still_guarded, "cpu", how)


def saved_whole_then_closed(rank, device):
    model = m.Model()
    with m.spread(model, device, (1, 1, 4), fsdp=False):
        with pytest.raises(TypeError, match=r"cannot be pickled.*state dict"):
            torch.save(model, io.BytesIO())
        model(*m.batch(rank, 8, device)).backward()
    before = m.whole(model.first.weight)
    m.sgd(model.parameters()).step()
    assert not torch.equal(model.first.weight, before)


def test_a_model_refuses_pickling_and_a_good_step_survives_close(ranks):
    m.on_ranks(ranks, saved_whole_then_closed, "cpu")
