"""The planner's own source, compiled for the host."""

import ctypes
import itertools
import shutil
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_ep.backends.cuda.config import Variant
from torch_ep.backends.cuda.plans.balance import B
from torch_ep.backends.cuda.prices import Prices, prices_of
from torch_ep.backends.cuda.runtime.compile import CSRC
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.cli._layers import real_routing

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

DEEPSEEK = prices_of(Variant(7168, 2048))
FIELDS = [name for name, _ in C.Loan._fields_]


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path, source = tmp_path_factory.mktemp("planner") / "planner.so", Path(__file__).with_name("planner_on_a_host.cpp")
    subprocess.run(
        ["g++", "-std=c++17", "-O1", "-ftrapv", "-shared", "-fPIC", f"-I{CSRC}", source, "-o", path], check=True
    )
    library = ctypes.CDLL(str(path))
    library.plan.restype = ctypes.c_int64

    def as_each_rank_sees_it(counts, ranks, spares, prices):
        """Each rank's cost and `Loans`."""
        before = (ctypes.c_int * (len(counts) + 1))(0, *itertools.accumulate(counts))
        prices, views = B.Prices(**prices._asdict()), [C.Loans() for _ in range(ranks)]
        sizes = ranks, len(counts) // ranks, spares
        costs = [library.plan(before, *sizes, ctypes.byref(prices), r, ctypes.byref(v)) for r, v in enumerate(views)]
        return costs, views

    return as_each_rank_sees_it


def as_dict(loan):
    return {name: getattr(loan, name) for name in FIELDS}


def computed_rows(counts, views):
    local = len(counts) // len(views)
    return [
        sum(counts[rank * local :][:local])
        - sum(loan.rows for loan in view.lent[: view.made])
        + sum(loan.rows for loan in view.borrowed[: view.taken])
        for rank, view in enumerate(views)
    ]


def cost_of(counts, views, prices):
    """Worked out from the loans, as `csrc/balance/params.cuh` defines the prices."""
    slowest = awaited = 0
    for rows, view in zip(computed_rows(counts, views), views, strict=True):
        borrowed = sum(loan.rows for loan in view.borrowed[: view.taken])
        crossing = (view.made + view.taken) * prices.fetch
        slowest = max(slowest, max(rows - borrowed, crossing) + borrowed + view.taken * prices.borrow)
        shelves = len({loan.expert for loan in view.lent[: view.made]})
        awaited = max(awaited, view.made * prices.repay + shelves * prices.shelve)
    return slowest + (prices.barrier + awaited if views[0].in_domain else 0)


@st.composite
def demands(draw):
    ranks, local = draw(st.sampled_from([2, 3, 4, 8, 16, 72])), draw(st.integers(1, 6))
    most = draw(st.sampled_from([5, 3000, 2**31 // (ranks * local) - 1]))
    rows = st.one_of(st.integers(0, most // 20), st.integers(0, most))
    counts = draw(st.lists(rows, min_size=ranks * local, max_size=ranks * local))
    prices = st.one_of(st.just(DEEPSEEK), st.builds(Prices, *[st.integers(0, 1 + most // 30)] * 5))
    return counts, ranks, draw(st.integers(1, C.kMostSpares)), draw(prices)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(demand=demands())
def test_any_plan_is_sound_shared_and_no_worse_than_none(plan, demand):
    counts, ranks, spares, prices = demand
    local, (costs, views) = len(counts) // ranks, plan(*demand)

    # All ranks reach the same plan.
    made = [as_dict(loan) for view in views for loan in view.lent[: view.made]]
    taken = [as_dict(loan) for view in views for loan in view.borrowed[: view.taken]]
    assert Counter(map(str, made)) == Counter(map(str, taken))
    assert {view.in_domain for view in views} == {len(made)}

    # Every row is computed once: the owner keeps the first, and the loans tile the rest.
    by_expert = defaultdict(list)
    for loan in sorted(taken, key=lambda loan: loan["first_row"]):
        assert loan["rows"] > 0 <= loan["first_row"] and loan["lender"] == loan["expert"] // local
        by_expert[loan["expert"]].append(loan)
    for expert, loans in by_expert.items():
        ends = [loan["first_row"] + loan["rows"] for loan in loans]
        assert ends == [*(loan["first_row"] for loan in loans[1:]), counts[expert]]

    # It fits the room. Kernels rely on shelves being numbered by their first loans.
    for view in views:
        lent = view.lent[: view.made]
        assert view.taken <= spares and view.made <= spares + 1 and not (view.made and view.taken)
        assert [loan.inbox for loan in lent] == list(range(view.made))
        shelved = list(dict.fromkeys(loan.expert for loan in lent))
        assert [loan.shelf for loan in lent] == [shelved.index(loan.expert) for loan in lent]

    none = max(sum(counts[rank * local :][:local]) for rank in range(ranks))
    assert set(costs) == {cost_of(counts, views, prices)}
    assert costs[0] < none if made else costs[0] == none


def test_a_trained_models_routing_is_evened_out(plan):
    for name, (ids, _) in real_routing(torch.device("cpu")).items():
        counts = (8 * ids.flatten().bincount(minlength=32)).tolist()
        rows = computed_rows(counts, plan(counts, 8, 2, DEEPSEEK)[1])
        assert max(rows) <= 1.06 * sum(rows) / 8, (name, rows)


def test_a_small_call_lends_nothing_however_skewed(plan):
    counts = [8 * 32 * 2] * 4 + [0] * 28  # 32 tokens on each of 8 ranks, all for rank 0
    assert plan(counts, 8, 2, DEEPSEEK)[1][0].in_domain == 0
    assert plan([64 * count for count in counts], 8, 2, DEEPSEEK)[1][0].in_domain == 3
