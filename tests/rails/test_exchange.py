"""The exchange kernel's own source, compiled for the host and run over a network that delays and reorders writes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++")

CSRC, HOST = Path(__file__).parents[2] / "csrc", Path(__file__).with_name("host")


def build(folder, old="", new=""):
    # A block of one warp is quicker to simulate, and has more peers than threads sooner.
    edits = {"layout/params.cuh": ("kBarrierThreads = 128", "kBarrierThreads = 32"), "rails/exchange.cuh": (old, new)}
    for name, (before, after) in edits.items():
        source = (CSRC / name).read_text()
        assert not before or source.count(before) == 1, f"{name} no longer has {before!r} once"
        (folder / name).parent.mkdir()
        (folder / name).write_text(source.replace(before, after))
    includes, program = [f"-I{each}" for each in (folder, HOST, CSRC)], folder / "exchange"
    subprocess.run(["g++", "-std=c++17", *includes, HOST / "exchange_on_a_bad_network.cpp", "-o", program], check=True)

    def ends(domains, calls=4, seed=1, mistake=""):
        arguments = map(str, (program, domains, calls, seed, mistake))
        return set(subprocess.check_output(list(arguments), text=True, timeout=300).splitlines())

    return ends


@pytest.fixture(scope="module")
def ends(tmp_path_factory):
    return build(tmp_path_factory.mktemp("intact"))


@pytest.mark.parametrize(("domains", "calls"), [(2, 200), (4, 50), (40, 3)])
def test_every_token_arrives_and_returns(ends, domains, calls):
    assert ends(domains, calls) == {"finished"}


@pytest.mark.parametrize(
    ("mistake", "expected"),
    [("absent", "timeout 4"), ("dies", "timeout 4"), ("strays", "out of step 4"), ("loses", "starved 0")],
)
def test_all_ranks_give_the_same_cause(ends, mistake, expected):
    """The rank that dies has said that it sent its rows, and none arrive. The one that loses some lives on."""
    for seed in range(1, 6):
        assert ends(5, seed=seed, mistake=mistake) == {expected}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param("if (step == 2) count_puts();", "", id="a flag stands for the puts before it"),
        pytest.param("if (step == 1 && p_.piece_count)", "if (step == 0 && p_.piece_count)", id="no ready round"),
        pytest.param("2 * p_.tag + (round & 1)", "2 * p_.tag", id="one source for both phases"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, old, new):
    assert build(tmp_path, old, new)(4, calls=50) - {"finished"}
