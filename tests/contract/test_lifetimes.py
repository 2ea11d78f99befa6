"""Groups that grow, end, or are shared by threads, and tensors that are not what forward left."""

import gc
import threading
import weakref

import pytest
import torch

import torch_ep
from tests.contract._kit import assert_same_bits, backward, caught, check, forward, leaves_of, make, step, to_cpu
from tests.contract._setups import ONE_EACH, across, cpu_threads, gloo, over, phases

ALONE = cpu_threads(1) + phases(1)


def _grow(rank, setup, small, large):
    mine = small.local(rank, setup.device)
    with setup.group(small) as group:
        load, leaves = group.expert_load, leaves_of(mine)
        fused, routed = forward(group, leaves), forward(group, leaves_of(mine), "routed")
        sent = torch_ep.dispatch(mine["x"], mine["ids"], mine["weights"], group)
        before = load.clone()
        group._grow(200)
        assert group.expert_load is load and torch.equal(load, before)
        for stale in routed.sum().backward, lambda: torch_ep.combine(sent.rows, sent.handle, group):
            with pytest.raises(ValueError, match="has grown since this handle's dispatch"):
                stale()
        results = to_cpu(backward(fused, leaves)), to_cpu(step(group, large.local(rank, setup.device), path="both"))
        assert load.sum() > before.sum()

        assert caught(group, lambda: forward(group, mine | {"ids": mine["ids"] + 99 * rank})) is not None
        group._grow(400)
        assert group._config.max_tokens == 200 and caught(group, lambda: None) is not None
    return results


@across(ONE_EACH)
def test_a_group_grows_between_forward_and_backward_and_keeps_a_fault(on):
    small, large = make(on, [5, 9]), make(on, [200, 3])
    before, after = zip(*on(_grow, small, large), strict=True)
    check(on, small, before)
    check(on, large, after, "both")


def _leave(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    bad = mine | {"ids": mine["ids"] + 99 * rank}
    with pytest.raises(torch_ep.Error, match="passed expert id"), setup.group(problem) as group:
        forward(group, bad)
    with pytest.raises(ValueError, match="is closed"):
        group.check()
    with pytest.raises(KeyError), setup.group(problem) as group:
        forward(group, bad)
        raise KeyError
    with setup.group(problem) as group:
        assert caught(group, lambda: forward(group, bad)) is not None
    with pytest.raises(torch_ep.Error, match="passed expert id"), setup.group(problem) as group:
        caught(group, lambda: forward(group, bad))
        group.reset()
        forward(group, bad)


@over(ONE_EACH)
def test_leaving_a_block_raises_a_fault_that_nothing_else_has(on):
    on(_leave, make(on))


def _drop(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    leaves, group = leaves_of(mine), setup.group(problem, name="dropped")
    y, backends = forward(group, leaves), [weakref.ref(each) for each in group._entry().backends]
    del group
    result = to_cpu(backward(y, leaves))  # which still needs the group
    del y
    gc.collect()
    assert [each() for each in backends] == [None] * len(backends)
    setup.group(problem, name="dropped").close()
    return result


@across(gloo(2) + phases(1))
def test_a_dropped_group_lasts_for_its_backward_and_is_then_freed(on):
    problem = make(on)
    check(on, problem, on(_drop, problem))


def _from_inference_mode(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    bad = mine | {"ids": mine["ids"] + 99}
    with torch.inference_mode():
        group = setup.group(problem)
        forward(group, mine)
        forward(None, mine)
    with group:
        for each in group, None:
            assert caught(group, lambda each=each: [forward(each, bad).cpu(), forward(each, mine)]) is not None
            group.reset()
        group.expert_load.zero_()
        assert_same_bits(step(group, mine), step(None, mine))


@over(ALONE)
def test_what_is_made_in_inference_mode_works_outside_it(on):
    on(_from_inference_mode, make(on))


def _two_threads(rank, setup, problem):
    mine, results = problem.local(rank, setup.device), []
    with setup.group(problem) as group:
        threads = [
            threading.Thread(target=lambda: results.extend(forward(group, mine).detach() for _ in range(5)))
            for _ in range(2)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
        wanted = forward(group, mine)
    assert len(results) == 10 and all(torch.equal(each, wanted) for each in results)


@across(gloo(2))
def test_threads_take_turns(on):
    on(_two_threads, make(on))


def _freed(rank, setup, problem):
    with setup.group(problem) as group:
        for key in "x", "ids", "gate_up", "down":
            leaves = leaves_of(problem.local(rank, setup.device))
            y = forward(group, leaves)
            leaves[key].untyped_storage().resize_(0)
            for action in y.sum().backward, lambda leaves=leaves: forward(group, leaves):
                with pytest.raises(ValueError, match=r"storage|freed"):
                    action()
        return to_cpu(step(group, problem.local(rank, setup.device)))


@over(ALONE)
def test_freed_storage_is_refused(on):
    problem = make(on)
    check(on, problem, on(_freed, problem))


def _shifted(tensor):
    """The same values, starting one element into a buffer."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _hooked(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    wrongs = lambda t: t[:-1], lambda t: t.double(), lambda t: t[None], lambda t: t.to("meta")
    with setup.group(problem) as group:
        for path, count in ("fused", 6), ("routed", 6):
            for victim in range(count):
                for wrong in wrongs:
                    packed = []

                    def pack(tensor, packed=packed):
                        packed.append(tensor.detach())
                        return len(packed) - 1

                    def unpack(index, packed=packed, victim=victim, wrong=wrong):
                        return wrong(packed[index]) if index == victim else packed[index]

                    leaves = leaves_of(mine)
                    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                        if path == "fused":
                            y = forward(group, leaves)
                        else:
                            routed = torch_ep.dispatch(leaves["x"], mine["ids"], leaves["weights"], group)
                            y = torch_ep.combine(routed.rows, routed.handle, group, weights=routed.weights)
                    assert len(packed) == count
                    # Where a gradient comes out in a wrong shape, autograd refuses it.
                    with pytest.raises((ValueError, TypeError, RuntimeError), match=r"backward: |invalid gradient"):
                        y.backward(mine["grad"])
        with torch.autograd.graph.saved_tensors_hooks(_shifted, lambda tensor: tensor):
            return to_cpu(step(group, mine, path="both"))


@over(ALONE)
def test_backward_checks_what_saved_tensor_hooks_give_back(on):
    problem = make(on)
    check(on, problem, on(_hooked, problem), "both")
