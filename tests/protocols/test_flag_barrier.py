"""The kernels' own barrier source, compiled for the host and run over a network that delays and reorders writes."""

import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

CSRC = Path(__file__).parents[2] / "csrc"
DRIVER = Path(__file__).with_name("barrier_on_a_bad_network.cpp")
HEADER = "comm/flag_barrier.cuh"
BEFORE_WRAP = 2**24 - 2


def build(folder, edits):
    source = (CSRC / HEADER).read_text()
    for old, new in edits.items():
        assert source.count(old) == 1, f"{HEADER} no longer has {old!r} once"
        source = source.replace(old, new)
    (folder / HEADER).parent.mkdir()
    (folder / HEADER).write_text(source)
    program = folder / "barrier"
    subprocess.run(["g++", "-std=c++17", "-O2", f"-I{folder}", f"-I{CSRC}", DRIVER, "-o", program], check=True)

    def ends(ranks, *, tags=16, calls=12, first_round=BEFORE_WRAP, seed=1, mistake=""):
        arguments = map(str, (program, ranks, tags, calls, first_round, seed, mistake))
        return set(subprocess.check_output(list(arguments), text=True, timeout=300).splitlines())

    return ends


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    return build(tmp_path_factory.mktemp("intact"), {})


@pytest.mark.parametrize("first_round", [1, BEFORE_WRAP, 2**32 - 2], ids=["fresh", "flags wrap", "counters wrap"])
@pytest.mark.parametrize(("ranks", "calls"), [(2, 5000), (23, 50), (64, 12)])
def test_every_rank_finishes_and_none_early(ends, ranks, calls, first_round):
    for seed in (1, 2, 3):
        assert ends(ranks, calls=calls, first_round=first_round, seed=seed) == {"finished"}


def test_1024_ranks(ends):
    assert ends(1024, calls=4) == {"finished"}


@pytest.mark.parametrize("ranks", [2, 23])
@pytest.mark.parametrize(
    ("mistake", "expected"),
    [("skips", "saw another op"), ("jumps", "saw another round"), ("faults", "faulted")],
)
def test_a_rank_that_errs_is_noticed_by_all(ends, ranks, mistake, expected):
    for seed in range(1, 21):
        assert ends(ranks, tags=1, seed=seed, mistake=mistake) - {"alarmed"} == {expected}


@pytest.mark.parametrize(
    "edits",
    [
        pytest.param({"int(round & 1)": "0", "behind != 2": "behind != 1"}, id="one phase"),
        pytest.param({"tag * 2 + ": ""}, id="tags share words"),
        pytest.param({"(round - seen) & kRoundMask": "(round & kRoundMask) - (seen & kRoundMask)"}, id="no wrap"),
        pytest.param({"seen == flag(round)": "seen != 0"}, id="any flag will do"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, edits):
    assert build(tmp_path, edits)(23) - {"finished"}
