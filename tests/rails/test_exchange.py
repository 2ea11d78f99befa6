"""The exchange's and the barrier's own sources, compiled for the host, on a network that delays and reorders writes."""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++")

CSRC, HOST = Path(__file__).parents[2] / "csrc", Path(__file__).with_name("host")
BARRIER = "barrier/domain_barrier.cuh"


def build(folder, old="", new="", file="rails/exchange.cuh"):
    # A block of one warp is quicker to simulate, and has more peers than threads sooner.
    edits = {"layout/params.cuh": ("kBarrierThreads = 128", "kBarrierThreads = 32"), file: (old, new)}
    shutil.copy(CSRC / "barrier.cu", folder)  # In its own folder it would find the headers beside it first.
    for name, (before, after) in edits.items():
        source = (CSRC / name).read_text()
        assert not before or source.count(before) == 1, f"{name} no longer has {before!r} once"
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(source.replace(before, after))
    includes, program = [f"-I{each}" for each in (folder, HOST, CSRC)], folder / "exchange"
    subprocess.run(["g++", "-std=c++17", *includes, HOST / "exchange_on_a_bad_network.cpp", "-o", program], check=True)

    def ends(domains, calls=4, seed=1, mistake="", size=1, moment=0, lag="", chunks=1):
        arguments = map(str, (program, domains, size, calls, seed, mistake, moment, lag, chunks))
        return set(subprocess.check_output(list(arguments), text=True, timeout=300).splitlines())

    return ends


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    return build(tmp_path_factory.mktemp("intact"))


@pytest.mark.parametrize(
    ("domains", "size", "calls", "chunks"), [(2, 1, 200, 1), (4, 2, 25, 1), (40, 1, 3, 1), (2, 1, 40, 3), (4, 2, 4, 8)]
)
def test_every_token_arrives_and_returns(ends, domains, size, calls, chunks):
    assert ends(domains, calls, size=size, chunks=chunks) == {"finished"}


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [("absent", "timeout 4"), ("dies", "timeout 4"), ("strays", "out of step 4"), ("loses", "starved 0")],
)
@pytest.mark.parametrize("chunks", [1, 3])
def test_all_ranks_give_the_same_cause(ends, mistake, expected, chunks):
    """The rank that dies has said that it sent its rows, and none arrive. The one that loses some lives on."""
    for seed in range(1, 6):
        assert ends(5, seed=seed, mistake=mistake, chunks=chunks) == {expected}


@pytest.mark.parametrize(("domains", "size"), [(3, 1), (1, 3), (2, 2)])
def test_all_ranks_hear_of_another_signature(ends, domains, size):
    for seed, chunks in enumerate((1, 1, 1, 3, 4), 1):
        outcome = ends(domains, seed=seed, mistake="skips a layer", size=size, chunks=chunks)
        assert outcome == {f"other signature {domains * size - 1}"}


def test_a_thread_with_several_peers_does_not_forget_the_absent_one(ends):
    assert ends(37, calls=2, mistake="absent") == {"timeout 4"}


def test_rows_that_are_lost_beside_slow_ones_blame_nobody(ends):
    assert ends(4, mistake="loses", lag="rows") == {"starved 0"}


def _kills(ends, domains, size, lag, chunks=1, stride=1):
    """How the survivors end, for each point of a call at which the last rank can die."""
    options = {"mistake": "killed", "size": size, "lag": lag, "chunks": chunks}
    outcomes = (ends(domains, seed=each, moment=each, **options) for each in itertools.count(0, stride))
    return itertools.takewhile({"finished"}.__ne__, outcomes)


LAGS = [(3, 2, ""), (5, 1, ""), (3, 1, "rows"), (2, 3, "experts"), (2, 2, "start")]


@pytest.mark.parametrize(("domains", "size", "lag"), LAGS)
def test_a_rank_killed_at_any_point_is_named_in_time(ends, domains, size, lag):
    outcomes = list(_kills(ends, domains, size, lag))
    assert len(outcomes) > 25
    assert set().union(*outcomes) == {f"timeout {domains * size - 1}"}


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize(("domains", "size", "lag"), [*LAGS, (2, 2, "rows")])
def test_a_rank_killed_during_any_chunk_is_named_in_time(ends, domains, size, lag, stride):
    outcomes = list(_kills(ends, domains, size, lag, 3, stride))
    assert len(outcomes) > 80 // stride
    assert set().union(*outcomes) == {f"timeout {domains * size - 1}"}


@pytest.mark.parametrize(
    ("file", "old", "new", "lag"),
    [
        pytest.param("rails/exchange.cuh", "[kOverdueWord] = kAlarmMark", "[kOverdueWord] = 0", "", id="no roll call"),
        pytest.param(BARRIER, " && !called", "", "experts", id="the barrier ignores the roll call"),
        pytest.param(BARRIER, " || pulse == before", "", "", id="a still pulse counts"),
        pytest.param(BARRIER, "pulse == 0 || pulse == before", "true", "start", id="no pulse counts"),
    ],
)
def test_a_planted_fault_in_the_blame_is_found(tmp_path, file, old, new, lag):
    assert any(outcome != {"timeout 5"} for outcome in _kills(build(tmp_path, old, new, file), 3, 2, lag))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("!count_puts(deadline_) || ", "", id="a flag stands for the puts before it"),
        pytest.param("if (step == kPut && p_.piece_count)", "if (!step && p_.piece_count)", id="no ready round"),
        pytest.param(" << (32 - kSignalBits)", "", id="signals wrap at 32 bits"),
        pytest.param("2 * p_.tag + (round & 1)", "2 * p_.tag", id="one source for both phases"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, old, new):
    ends = build(tmp_path, old, new)
    assert ends(4, calls=50) - {"finished"}
    assert ends(4, calls=20, chunks=3) - {"finished"}
