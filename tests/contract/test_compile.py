"""Tracing. The compilers are not thread-safe, so these ranks are processes."""

from unittest import mock

import torch
from torch._dynamo.utils import counters

import torch_ep
from tests.contract._kit import check, forward, leaves_of, make, step, to_cpu
from tests.contract._setups import across, gloo, over, processes
from torch_ep.ops._entry import Entry

EVERY_SIZE = gloo(1, 2, 4) + processes(1, 2, 4, 8)
CHECKED_ELSEWHERE = {
    "_dispatch_fp8",
    "_dispatch_quantized",
    "_mega_moe_backward_into",
    "_refuse_scale_gradient",
    "_take_counts",
}


def _opcheck(rank, setup, problem):
    ops = torch.ops.ep
    plain = problem.local(rank, setup.device)
    leaves = leaves_of(plain)
    with setup.paced_group(problem) as group:
        name, share = group.name, len(group.local_experts)
        tokens, plain_tokens = ([each[key] for key in ("x", "ids", "weights")] for each in (leaves, plain))
        matrices = plain["gate_up"], plain["down"]
        rows, weights, _, _, *handle = ops.dispatch(*plain_tokens, name, share, 400)
        _, saved = ops.mega_moe(*plain_tokens, *matrices, name, 2, 50)
        needs = [True] * 4 + [False] * 2
        calls = {
            "dispatch": (*tokens, name, share, 400),
            "combine": (rows.clone().requires_grad_(), handle, name, 2, weights.clone().requires_grad_()),
            "mega_moe": (*tokens, leaves["gate_up"], leaves["down"], name),
            "rail_barrier": (plain["x"], name, 5),
            "_count": (*plain_tokens, name, share, 2, 8),
            "_dispatch_backward": (rows, weights, handle, name, 2),
            "_combine_backward": (plain["grad"], handle, name, 2),
            "_mega_moe_backward": (plain["grad"], saved, needs, *plain_tokens, *matrices, name, 2, 50),
        }
        reports = {op: torch.library.opcheck(getattr(ops, op).default, args) for op, args in calls.items()}
        group.check()
    return reports


@across(EVERY_SIZE, usual=["2", "2x2"])
def test_opcheck(on):
    registered = {name.split("::")[1] for name in torch._C._dispatch_get_all_op_names() if name.startswith("ep::")}
    for reports in on(_opcheck, make(on, [9 + rank for rank in range(on.size)])):
        assert set(reports) == registered - CHECKED_ELSEWHERE
        assert {verdict for report in reports.values() for verdict in report.values()} == {"SUCCESS"}


def _compiled(rank, setup, problems, capacity, settings):
    torch._dynamo.reset()
    counters.clear()
    layer = torch.compile(forward, fullgraph=True, **settings)
    results, ops, backend = [], [], Entry.backend

    def noting(entry, op, *args):  # A Mock would keep the tensors alive, in the CUDA graphs' pool.
        ops.append(op)
        return backend(entry, op, *args)

    make_group = setup.group if "mode" in settings else setup.paced_group  # a graph cannot meet
    with make_group(problems[0], max_tokens=200) as group:
        for problem in problems:
            torch.compiler.cudagraph_mark_step_begin()
            mine = problem.local(rank, setup.device)
            ops.clear()
            with mock.patch.object(Entry, "backend", noting):
                results.append(to_cpu(step(group, mine, layer=layer, path="both", capacity=capacity)))
        group.check()
    return results, counters["stats"]["unique_graphs"], ops


def _check_compiled(on, problems, capacity, **settings):
    """For each rank: the graphs that Dynamo made, and the ops that ran from Python in the last step."""
    results, graphs, ops = zip(*on(_compiled, problems, capacity, settings), strict=True)
    for problem, each in zip(problems, zip(*results, strict=True), strict=True):
        check(on, problem, each, "both")
    return graphs, ops


@across(EVERY_SIZE, usual=["2"])
def test_inductor_compiles_one_graph_for_every_token_count(on):
    problems = [make(on, [count + 2 * rank for rank in range(on.size)], seed=count) for count in (21, 150, 3)]
    graphs, ops = _check_compiled(on, problems, 1000, dynamic=True)
    assert graphs == (1,) * on.size
    forwards, backwards = ["mega_moe", "rail_barrier", "dispatch", "combine"], ["combine", "dispatch", "mega_moe"]
    assert ops == (forwards + [f"{op} backward" for op in backwards],) * on.size


@over(gloo(2) + processes(2))
def test_inductor_with_exact_capacity_and_ranks_without_tokens(on):
    # Torch 2.11 divides by zero when it launches a tiled Triton kernel, here the test's own experts, on no rows.
    options = {"triton.max_tiles": 1} if torch.__version__ < "2.13" else None
    _check_compiled(on, [make(on, [0, 5]), make(on, [0, 0])], None, dynamic=False, options=options)


@across(processes(1, 2, 4, 8), may_sync=False)
def test_reduce_overhead(on):
    problems = [make(on, seed=seed) for seed in range(5)]  # warm-up, recording, then replays
    graphs, ops = _check_compiled(on, problems, 1000, mode="reduce-overhead")
    assert graphs == (1,) * on.size
    assert ops == ([],) * on.size, "these ops were left out of the CUDA graphs"


def test_a_groups_attributes_trace():
    @torch.compile(fullgraph=True, backend="eager", dynamic=True)
    def read(x, group):
        sizes = group.rank, group.world_size, len(group.local_experts), group.local_experts.start
        return x + group.expert_load.sum(), group.name, sizes

    with torch_ep.ExpertGroup(num_experts=6, top_k=2, hidden=8, max_tokens=4, device="cpu", name="traced") as group:
        assert read(torch.ones(3), group)[1:] == ("traced", (0, 1, 6, 0))
