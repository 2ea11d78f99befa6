"""Making, naming and closing groups, and their domains."""

import copy
import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist

import torch_ep
from tests.contract._kit import caught, check, forward, make, step, to_cpu
from tests.contract._setups import ONE_EACH, cpu_threads, gloo, host_barrier, nccl, over, processes

SIZES = {"num_experts": 4, "top_k": 2, "hidden": 8, "max_tokens": 16}


def _refusal(rank, setup, changes):
    with pytest.raises(ValueError) as error:
        torch_ep.ExpertGroup(**SIZES | {"device": setup.device} | changes[rank])
    with torch_ep.ExpertGroup(**SIZES, device=setup.device) as group:  # The ranks are still in step.
        return str(error.value), group.name


@over(ONE_EACH)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ([{}, {"hidden": 12}], "hidden is 8 on rank 0; 12 on rank 1"),
        ([{}, {"hidden": 8.0}], "hidden is 8 on rank 0; 8.0 on rank 1"),
        ([{}, {"device": "abacus"}], "rank 1 cannot use device='abacus'"),
        ([{"timeout": 9, "top_k": 0}, {"timeout": 9.0, "top_k": 0}], "top_k must be from 1"),  # They do agree.
        ([{"num_experts": 8}, {}], "num_experts is 8 on rank 0; 4 on rank 1"),
        ([{}, {"max_tokens": 17, "top_k": 1}], "1 on rank 1, and max_tokens is 16 on rank 0; 17 on rank 1"),
        ([{}, {"name": "moe"}], "name is None on rank 0; 'moe' on rank 1"),
        ([{"backend": "collective"}, {}], "backend is 'collective' on rank 0; 'auto' on rank 1"),
        ([{"num_experts": 5}] * 2, "num_experts (5) must be a multiple of the number of ranks (2)"),
    ],
)
def test_every_rank_refuses_bad_or_unequal_settings(on, changes, message):
    for text, name in on(_refusal, changes):
        assert message in text
        assert name == "ep0"


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"num_experts": 8193}, ValueError, "num_experts must be from 1 to 8192, got 8193"),
        ({"top_k": 33}, ValueError, "top_k must be from 1 to 32, got 33"),
        ({"hidden": 12}, ValueError, "hidden must be a multiple of 8, got 12"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be from 1 to"),
        ({"max_tokens": 2**30}, ValueError, r"below 2\*\*31, got 1 \* 1073741824 \* 2"),
        ({"hidden": 8.0}, TypeError, "hidden must be an int, got 8.0"),
        ({"ranks_per_domain": 2}, ValueError, "ranks_per_domain must be from 1 to 1, got 2"),
        ({"timeout": 0}, ValueError, "timeout must be a positive"),
        ({"timeout": float("nan")}, ValueError, "timeout must be a positive"),
        ({"timeout": None}, TypeError, "timeout must be a number of seconds, got None"),
        ({"backend": "nccl"}, ValueError, "backend must be one of 'auto', 'cuda', 'collective', got 'nccl'"),
        ({"backend": "cuda"}, ValueError, "the kernels cannot serve: the device is cpu"),
        ({"on_fault": "ignore"}, ValueError, "on_fault must be one of 'raise', 'defer'"),
        ({"name": 3}, TypeError, "name must be a str or None, got 3"),
        ({"process_group": "world"}, TypeError, "process_group must be a ProcessGroup or None, got str"),
    ],
)
def test_bad_settings(changes, error, message):
    with pytest.raises(error, match=message):
        torch_ep.ExpertGroup(**SIZES | {"device": "cpu"} | changes)


def test_workspace_bytes_needs_no_gpu_and_has_the_same_limits():
    small, large = (torch_ep.workspace_bytes(world_size=2, **SIZES | {"max_tokens": count}) for count in (16, 2**16))
    assert 0 < small < large
    with pytest.raises(ValueError, match="world_size must be from 1 to 1024, got 2048"):
        torch_ep.workspace_bytes(world_size=2048, **SIZES)


def _names(rank, setup):
    def group(**settings):
        return torch_ep.ExpertGroup(**SIZES, device=setup.device, **settings)

    first, second = group(), group()
    assert (first.name, second.name) == ("ep0", "ep1")
    assert (first.rank, first.world_size, first.local_experts) == (rank, 2, range(2 * rank, 2 * rank + 2))
    assert copy.deepcopy([first])[0] is copy.copy(first) is first
    if rank == 0:
        first.close()
    assert group().name == "ep2"  # "ep0" is free on one rank only.
    with pytest.raises(ValueError, match="'ep0'"):
        group(name="ep0")
    first.close()
    with pytest.raises(ValueError, match="'ep0' is closed"):
        torch_ep.rail_barrier(first)
    heir = group()
    first.close()
    with pytest.raises(ValueError, match="'ep0' is closed"):
        first.check()
    heir.check()
    return heir.name


@over(ONE_EACH + cpu_threads(2))
def test_names_are_equal_on_all_ranks_and_freed_by_close(on):
    assert on(_names) == ["ep0", "ep0"]


def _workspaces(rank, setup, first, second):
    a, b = first.local(rank, setup.device), second.local(rank, setup.device)
    with setup.group(first) as one, setup.group(second) as other:
        results = to_cpu(step(one, a, path="both")), to_cpu(step(other, b, path="both"))
        if setup.backend == "cuda":
            for group in (one, other):
                sizes = {key: getattr(group._config, key) for key in ("world_size", *SIZES)}
                assert group._backend.workspace.numel() == torch_ep.workspace_bytes(**sizes)
            host_barrier()
            before = torch.cuda.memory_allocated()
            host_barrier()
        for layer in range(48):
            assert torch.equal(forward(one, a, "both").cpu(), results[0]["y"]), layer
            assert torch.equal(forward(other, b, "both").cpu(), results[1]["y"]), layer
        if setup.backend == "cuda":
            host_barrier()
            assert torch.cuda.memory_allocated() <= before
    return results


@over(ONE_EACH)
def test_48_layers_on_each_of_two_groups_share_one_workspace_each(on):
    problems = make(on), make(on, [11, 3], experts=2, top_k=10, hidden=32, inner=16)
    for problem, results in zip(problems, zip(*on(_workspaces, *problems), strict=True), strict=True):
        check(on, problem, results, "both")


def _subgroups(rank, setup, problems, process_backend):
    parts = [dist.new_group(ranks, backend=process_backend) for ranks in ([0, 2], [1, 3])]
    problem = problems[rank % 2]
    with pytest.raises(ValueError, match=f"rank {rank} is not a member"):
        setup.group(problem, process_group=parts[1 - rank % 2])
    mine = problem.local(rank // 2, setup.device)
    with setup.group(problem, process_group=parts[rank % 2]) as group:
        result = to_cpu(step(group, mine, path="both"))
        if rank == 3:
            mine["ids"][0, 0] = 77
        return result, caught(group, lambda: forward(group, mine))


@over(gloo(4) + processes(4) + nccl(4))
def test_subgroups_are_independent_and_errors_give_global_ranks(on):
    problems = [make(on, [20, 9], seed=seed) for seed in range(2)]
    process_backend = "nccl" if on.setup in nccl(4) else "gloo"
    results, errors = zip(*on(_subgroups, problems, process_backend), strict=True)
    for index, problem in enumerate(problems):
        check(on, problem, results[index::2], "both")
    assert errors[0::2] == (None, None)
    assert all("rank 3 passed expert id 77" in str(error) for error in errors[1::2])


def _beside_all_gather(rank, setup, problem):
    mine, other = problem.local(rank, setup.device), dist.new_group()
    shard = torch.full((1000,), float(rank), device=setup.device)
    whole = shard.new_empty(2, 1000)
    with setup.group(problem) as group:
        dist.all_gather(list(whole), shard, other)  # Connecting blocks the host, and so does loading a kernel.
        step(group, mine, path="both", capacity=1000)
        whole.zero_()
        group.check()
        if rank % 2 == 0:
            work = dist.all_gather(list(whole), shard, other, async_op=True)
        result = step(group, mine, path="both", capacity=1000)
        if rank % 2 == 1:
            work = dist.all_gather(list(whole), shard, other, async_op=True)
        work.wait()
        group.check()
    return to_cpu(result), whole.mean(1).tolist()


@over(gloo(2) + processes(2) + nccl(2))
def test_ranks_may_order_a_side_streams_all_gather_differently(on):
    problem = make(on)
    results, means = zip(*on(_beside_all_gather, problem), strict=True)
    check(on, problem, results, "both")
    assert means == ([0, 1], [0, 1])


def _float32_on_a_gpu(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group, pytest.raises(TypeError, match=r"mega_moe got torch\.float32"):
        forward(group, mine)
    with setup.group(problem, backend="auto") as group, warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        result = to_cpu(step(group, mine, path="both"))
        with pytest.raises(ValueError, match="on cpu, but group 'ep0' is on cuda:"):
            forward(group, problem.local(rank, "cpu"))
    return result, [str(each.message) for each in seen if "torch_ep" in str(each.message)]


@over(processes(2))
def test_float32_misses_the_kernels_with_one_warning_or_an_error(on):
    problem = make(on, dtype=torch.float32)
    results, messages = zip(*on(_float32_on_a_gpu, problem), strict=True)
    check(on, problem, results, "both")
    assert all(len(each) == 1 and "torch.float32" in each[0] for each in messages)


def _on_hosts(rank, setup, hosts):
    threading.current_thread().name = hosts[rank]
    return torch_ep.ExpertGroup(**SIZES, device="cpu")._config.ranks_per_domain


@over(cpu_threads(4))
def test_on_the_cpu_no_domain_spans_two_hosts(on, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: threading.current_thread().name)
    for hosts, size in (("aaaa", 4), ("aabb", 2), ("abcd", 1), ("aaab", 1), ("abab", 1)):
        assert on(_on_hosts, hosts) == [size] * 4


def _rails(rank, setup, problem, passed):
    """Rank 3 holds back until rail 0 has passed its barrier, which rank 1, on its own rail, must not have."""
    with setup.group(problem, ranks_per_domain=2) as group:
        if rank == 3:
            assert passed[0].wait(20) and passed[2].wait(20)
            time.sleep(0.3)
            assert not passed[1].is_set()
        torch_ep.rail_barrier(group, tag=15)
        passed[rank].set()
        result = step(group, problem.local(rank, setup.device), path="both")
        group.check()
        return result


@over(cpu_threads(4))
def test_rail_barrier_joins_the_rail_and_nobody_else(on):
    problem = make(on)
    check(on, problem, on(_rails, problem, [threading.Event() for _ in range(4)]), "both")


def _rail_faults(rank, setup, problem):
    mine = problem.local(rank, setup.device)
    with setup.group(problem, ranks_per_domain=2, timeout=2.0) as group:
        step(group, mine, path="both")
        errors = []
        for actions in (
            [lambda: torch_ep.rail_barrier(group, tag=int(rank == 2)), lambda: forward(group, mine)],
            [lambda: torch_ep.rail_barrier(group) if rank == 2 else forward(group, mine)],
            [lambda: None if rank == 2 else torch_ep.rail_barrier(group)],
        ):
            errors.append(caught(group, lambda actions=actions: [action() for action in actions]))
            group.reset()
        return *errors, to_cpu(step(group, mine, path="both"))


@over(gloo(4))
def test_faults_on_a_rail(on):
    problem = make(on)
    tags, ops, absences, results = zip(*on(_rail_faults, problem), strict=True)
    assert all(isinstance(error, torch_ep.OutOfStepError) for error in tags + ops)
    assert all("tag 0" in str(error) and "tag 1" in str(error) for error in tags)
    assert all("rank 2 is in rail_barrier while rank 0 is in mega_moe" in str(error) for error in ops)
    assert "rank 2 did not reach rail_barrier within 2 s" in str(absences[0])
    check(on, problem, results, "both")
