"""Values and gradients against float64."""

from dataclasses import replace

import pytest
import torch

import torch_ep
from tests.contract._kit import check, make, step, to_cpu, verify
from tests.contract._setups import EVERY_FORM, EVERY_SIZE, ONE_EACH, across, gloo, nccl, over, phases


@across(EVERY_FORM)
def test_mega_moe(on):
    verify(on, make(on))


@across(EVERY_FORM)
def test_dispatch_and_combine(on):
    verify(on, make(on), path="routed")


@across(EVERY_SIZE + nccl(2))
def test_dispatch_and_combine_with_capacity_and_alignment(on):
    verify(on, make(on), path="routed", capacity=1500, align=16)


def _dispatch(rank, setup, problem, capacity, align):
    mine = problem.local(rank, setup.device)
    with setup.group(problem) as group:
        routed = torch_ep.dispatch(mine["x"], mine["ids"], mine["weights"], group, capacity=capacity, align=align)
        padding = (routed.rows == 0).all(1, keepdim=True)
        y = torch_ep.combine(routed.rows.masked_fill(padding, torch.nan), routed.handle, group)
        group.check()
        return [each.cpu() for each in (*routed[:4], y)]


@across(EVERY_SIZE + nccl(2))
@pytest.mark.parametrize(("capacity", "align"), [(None, 1), (None, 8), (1500, 16)])
def test_rows_come_by_expert_rank_token_and_slot_and_combine_skips_padding(on, capacity, align):
    problem = make(on)
    problem = replace(problem, x=[(4 * x).round() + 0.5 for x in problem.x])  # so that sums are exact
    share = 16 // on.size
    x, ids, weights = map(torch.cat, (problem.x, problem.ids, problem.weights))
    for rank, (rows, row_weights, counts, offsets, y) in enumerate(on(_dispatch, problem, capacity, align)):
        want_rows, want_weights, want_counts, ends = torch.zeros_like(rows), torch.zeros(len(rows)), [], [0]
        for expert in range(rank * share, (rank + 1) * share):
            tokens, slots = torch.where(ids == expert)
            place = slice(ends[-1], ends[-1] + len(tokens))
            want_rows[place], want_weights[place] = x[tokens], weights[tokens, slots]
            want_counts.append(len(tokens))
            ends.append(ends[-1] + -(-len(tokens) // align) * align)
        assert (counts.tolist(), counts.dtype) == (want_counts, torch.int64)
        assert (offsets.tolist(), offsets.dtype) == (ends[1:], torch.int32)
        assert len(rows) == (capacity or ends[-1])
        assert torch.equal(rows, want_rows)
        assert torch.equal(row_weights, want_weights)
        assert torch.equal(y, problem.x[rank] * (problem.ids[rank] >= 0).sum(1, keepdim=True))


def _in_layout(rank, setup, problem, pair, transposed):
    mine = problem.local(rank, setup.device)
    if pair:
        mine["gate_up"], mine["up"] = (half.contiguous() for half in mine["gate_up"].chunk(2, dim=1))
    if transposed:
        mine |= {key: mine[key].mT.contiguous().mT for key in ("gate_up", "up", "down") if key in mine}
    with setup.group(problem) as group:
        return to_cpu(step(group, mine, **problem.options))


@over(ONE_EACH)
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
@pytest.mark.parametrize("layout", ["stacked", "interleaved", "pair"])
def test_weight_layouts(on, layout, transposed):
    problem = make(on, interleaved=layout == "interleaved")
    check(on, problem, on(_in_layout, problem, layout == "pair", transposed))


@across(ONE_EACH)
@pytest.mark.parametrize("layout", ["interleaved", "pair"])
def test_biases_and_clamps(on, layout):
    activation = torch_ep.SwiGLU(alpha=1.702, limit=1.3, up_offset=1.0)
    problem = make(on, [300, 200], biases=True, activation=activation, interleaved=layout == "interleaved")
    check(on, problem, on(_in_layout, problem, layout == "pair", layout == "interleaved"))


@over(ONE_EACH)
def test_geglu(on):
    verify(on, make(on, activation=torch_ep.GeGLU()))


@across(ONE_EACH)
@pytest.mark.parametrize("biases", [False, True], ids=["plain", "transposed with biases"])
def test_relu2(on, biases):
    problem = make(on, [300, 70], biases=biases, activation=torch_ep.ReLU2())
    check(on, problem, on(_in_layout, problem, False, biases))


@across(ONE_EACH)
def test_float16(on):
    verify(on, make(on, dtype=torch.float16), path="both")


@across(gloo(2))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_on_the_collective_back_end(on, dtype):
    problem = make(on, dtype=dtype, biases=True)
    verify(on, replace(problem, weights=[each.to(dtype) for each in problem.weights]), path="both")


@across(ONE_EACH)
def test_int32_ids_and_router_weights_in_the_tokens_dtype(on):
    problem = make(on, dtype=torch.bfloat16)
    ids, weights = [each.int() for each in problem.ids], [each.bfloat16() for each in problem.weights]
    verify(on, replace(problem, ids=ids, weights=weights), path="both")


def restride(tensor, kind):
    rows, columns = tensor.shape
    view = {
        "contiguous": lambda: tensor.new_zeros(rows, columns),
        "transposed": lambda: tensor.new_zeros(columns, rows).T,
        "padded": lambda: tensor.new_zeros(rows, columns + 8)[:, 8:],
        "misaligned": lambda: tensor.new_zeros(rows, columns + 3)[:, 1:-2],
        "stepped": lambda: tensor.new_zeros(2 * rows, 2 * columns)[::2, ::2],
    }[kind]()
    return view.copy_(tensor)


def _strided(rank, setup, problem, kind):
    mine = problem.local(rank, setup.device)
    for key in ("x", "ids", "weights", "grad"):
        mine[key] = mine[key][:1].expand_as(mine[key]) if kind == "expanded" else restride(mine[key], kind)
    with setup.group(problem) as group:
        return to_cpu(step(group, mine, path="both"))


@across(ONE_EACH + phases(1))
@pytest.mark.parametrize("kind", ["transposed", "padded", "misaligned", "stepped", "expanded"])
def test_strided_inputs(on, kind):
    problem = make(on)
    if kind == "expanded":
        keys = ("x", "ids", "weights", "grad")
        problem = replace(problem, **{key: [t[:1].repeat(len(t), 1) for t in getattr(problem, key)] for key in keys})
    check(on, problem, on(_strided, problem, kind), "both")


def _frozen(rank, setup, problem, plans):
    with setup.group(problem) as group:
        mine = problem.local(rank, setup.device)
        results = [to_cpu(step(group, mine, plan[rank], path="both", **problem.options)) for plan in plans]
        group.check()
        return results


def _check_plans(on, problem, plans):
    for plan, results in zip(plans, zip(*on(_frozen, problem, plans), strict=True), strict=True):
        check(on, problem, results, "both", plan)


ALL = ("x", "weights", "gate_up", "down")


@across(gloo(1, 2) + phases(1, 2))
def test_frozen_inputs_get_no_gradient_and_the_rest_are_right(on):
    subsets = [(key,) for key in ALL] + [tuple(set(ALL) - {key}) for key in ALL] + [ALL[:2], ALL[2:], ALL]
    _check_plans(on, make(on), [[subset] * on.size for subset in subsets])


@across(gloo(2))
def test_biases_train_alone(on):
    _check_plans(on, make(on, biases=True), [[(*ALL, bias)] * 2 for bias in ("gate_up_bias", "down_bias")])


@across(gloo(4) + phases(4))
def test_ranks_may_need_different_gradients(on):
    plans = [[ALL, (), ("x",), ("gate_up", "down")], [ALL, ALL, ALL, ALL[1:]], [ALL[:2], ALL, ("x", *ALL[2:]), ALL]]
    _check_plans(on, make(on), plans)


@across(gloo(2) + phases(1, 2))
@pytest.mark.parametrize("top_k", [1, 6, 10, 32])
def test_any_top_k(on, top_k):
    verify(on, make(on, top_k=top_k), path="both")


@over(gloo(1) + phases(2))
@pytest.mark.parametrize(("hidden", "inner", "top_k"), [(2880, 2880, 1), (2048, 1408, 6), (32, 16, 10)])
def test_sizes_that_are_not_multiples_of_a_tile(on, hidden, inner, top_k):
    tokens = [150, 70] if on.device == "cuda" else [8]
    verify(on, make(on, tokens, experts=on.size, top_k=top_k, hidden=hidden, inner=inner), path="both")


def _groupless(rank, setup, problem):
    return to_cpu(step(None, problem.local(0, setup.device)))


@over(gloo(1) + phases(1))
@pytest.mark.parametrize("tokens", [0, 50, 3000])
def test_mega_moe_without_a_group(on, tokens):
    problem = make(on, [tokens])
    check(on, problem, on(_groupless, problem))


def _through_float32(rank, setup, problem, first, second):
    def layer(group, tensors):
        routed = torch_ep.dispatch(tensors["x"].to(first), tensors["ids"], tensors["weights"], group)
        experts = torch.arange(group.local_experts.start, group.local_experts.stop, device=setup.device)
        rows = routed.rows * (1 + experts.repeat_interleave(routed.counts)[:, None] / 16)
        return torch_ep.combine(rows.to(second), routed.handle, group, weights=routed.weights).bfloat16()

    with setup.group(problem, backend="auto") as group:
        return to_cpu(step(group, problem.local(rank, setup.device), layer=layer))


@across(gloo(2) + phases(1, 2))
@pytest.mark.filterwarnings("ignore:torch_ep uses its collective back end")
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
def test_rows_may_come_back_in_another_dtype_and_so_through_the_other_back_end(on, dtypes):
    problem = make(on, dtype=torch.bfloat16)
    check(on, problem, on(_through_float32, problem, *dtypes), "routed")
