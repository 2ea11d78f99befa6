"""The benchmark's sections that cross links: the paced rail, and the ranks of a launcher. None judges a time."""

import contextlib
import gc
import io
import json
import subprocess
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import torch_ep
from tests.cli.test_bench import PretendCard
from tests.emulator import emulated
from torch_ep.cli import _bench, _launcher
from torch_ep.cli._bench import job, paced
from torch_ep.cli._bench.stopwatch import Stopwatch
from torch_ep.cli._layers import SHAPES, Shape
from torch_ep.cli._main import main
from torch_ep.cli._stock import WrongResultError
from torch_ep.testing._paced import in_chunks

TINY = Shape(24, 64, 32, 8, 2)


def test_the_paced_rail_counts_what_it_carries(monkeypatch):
    card = PretendCard(1.0)
    card.backend, card.sms = "cuda", 4
    monkeypatch.setattr(paced, "DEEPSEEK", Shape(24, 128, 64, 32, 4))
    monkeypatch.setattr(paced, "RANKS_PER_DOMAIN", 1)
    monkeypatch.setattr(paced, "DOMAINS", (2,))
    monkeypatch.setattr(paced, "RATIOS", (1e-6,))
    with emulated() as launched, in_chunks(3):
        forward, backward = paced.paced_rail(card)
    assert "ep_deliver" in launched
    rows = 24 * 128 * 2 / 1e6  # Every token picks every expert. Ids, weights and headers go too.
    assert 2 * rows < forward["MB sent"] < 2.2 * rows
    assert 3 * rows < backward["MB sent"] < 3.3 * rows
    assert forward["network ms"] == pytest.approx(forward["MB sent"] / forward["GB/s"])


def _launched(rank, per_domain, factor=1):
    right, group = torch_ep.mega_moe, torch_ep.ExpertGroup
    with (
        mock.patch.dict(SHAPES, mixtral=TINY),
        mock.patch.multiple(_bench, why_no_card=lambda: None, Card=PretendCard),
        mock.patch.object(PretendCard, "seconds", 1e-3, create=True),
        mock.patch.multiple(_launcher, launched_ranks=lambda: 4, join=lambda: None),
        mock.patch.object(_bench.warm_up, "compile_side_by_side"),
        mock.patch("torch.distributed.destroy_process_group"),
        mock.patch("torch_ep.ExpertGroup", lambda **sizes: group(**sizes, ranks_per_domain=per_domain)),
        mock.patch("torch_ep.mega_moe", lambda *layer, **options: factor * right(*layer, **options)),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        try:
            status = main(["bench", "--shapes", "mixtral", "--contenders", "stock-eager", "--json"])
        except WrongResultError as error:
            return str(error)
        return status, out.getvalue(), (job._own_layer(TINY, 4, torch.device("cpu")).ids // 2).tolist()


def test_a_job_prints_once_and_counts_what_crosses_each_link(ranks):
    statuses, outputs, targets = zip(*ranks(_launched, 4, 2), strict=True)
    assert (statuses, outputs[1:]) == ((0,) * 4, ("",) * 3)
    forward, training, alone = json.loads(outputs[0])["sections"]["job"]
    tokens = [(rank, token) for rank, own in enumerate(targets) for token in own]
    visits = sum(any(each // 2 != rank // 2 for each in token) for rank, token in tokens)
    off_rail = [[each for each in token if each % 2 != rank % 2] for rank, token in tokens]
    pulls, pushes, mb = sum(len(set(each)) for each in off_rail), sum(map(len, off_rail)), 2 * TINY.hidden / 4e6
    assert forward["network MB"] == alone["network MB"] == pytest.approx(2 * visits * mb)
    assert forward["domain MB"] == pytest.approx((pulls + pushes) * mb)
    assert training["domain MB"] == pytest.approx((3 * pulls + 2 * pushes) * mb)
    assert forward["network GB/s"] == forward["network MB"] / forward["torch_ep ms"]
    assert (forward["ranks"], forward["speed-up"]) == ("2 x 2", forward["stock eager ms"] / forward["torch_ep ms"])


def test_a_job_does_not_time_a_wrong_result(ranks):
    assert all("torch_ep: the output is off by" in message for message in ranks(_launched, 4, 4, 1.05))


@pytest.mark.parametrize(("ranks", "section", "cure"), [(None, "job", "use torchrun"), (2, "forward", "a launcher")])
def test_a_section_in_the_wrong_place_is_refused(capsys, monkeypatch, ranks, section, cure):
    monkeypatch.setattr(_launcher, "launched_ranks", lambda: ranks)
    assert main(["bench", "--only", section]) == 2
    assert cure in capsys.readouterr().err


@pytest.mark.gpu
def test_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    options = ["--shapes", "qwen3-30b-t1024", "--seconds", "0.1", "--json"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "torch_ep", "bench", *options]
    out = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=300)
    print(out)
    rows = json.loads(out[out.index("{") :])["sections"]["job"]  # NCCL may greet first.
    assert [(row["work"], row["back end"]) for row in rows] == [
        (work, "cuda") for work in ("forward", "forward + backward", "rows alone")
    ]
    assert all(row["domain GB/s"] > 0 and row["stock eager ms"] > 0 for row in rows)
    assert "stock compiled ms" in rows[0]


def test_a_stopwatch_frees_its_graph_as_soon_as_it_is_dropped():
    card = SimpleNamespace(graph=lambda run: lambda: run)
    gc.disable()
    try:
        replay = weakref.ref(Stopwatch(card, lambda order: [], print).replay)
        assert replay() is None
    finally:
        gc.enable()
