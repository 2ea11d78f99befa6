"""Headroom and competitors set the speed, never the result."""

import re

import pytest
import torch

from torch_ep.cli import _stress
from torch_ep.cli._card import Card
from torch_ep.cli._layers import SHAPES, Shape
from torch_ep.cli._main import main
from torch_ep.testing._competitor import Competitor, grid_barrier_finishes, hold_sms

SHAPE = Shape(8192, 128, 64, 8, 2)  # More tiles than SMs.


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "headrooms"), [(1, [0, 1, 2, 8]), (4, [0, (0, 1, 2, 8)])])
def test_every_op_gives_the_same_bits_while_sms_are_held(ranks, headrooms):
    card = Card()
    held = [1, 2, 8, card.sms // 2, card.sms - 4]
    trials, _ = _stress.run_trials(card, SHAPE, ranks, headrooms, held)
    assert len(trials) == len(_stress.OPS) * len(headrooms) * len(_stress.STARTS) * len(held)
    assert [trial for trial in trials if trial.failure] == []


@pytest.mark.gpu
def test_the_command_and_its_control(capsys, monkeypatch):
    monkeypatch.setitem(SHAPES, "qwen3-30b", SHAPE)
    assert main(["stress", "--held", "2", "8", "--headroom", "0", "2", "100"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"\| 0 +\| finishes +\| stuck +\| stuck", out)
    assert re.search(r"\| 2 +\| finishes +\| finishes +\| stuck", out)


@pytest.mark.gpu
@pytest.mark.smoke
def test_a_competitor_lets_go_at_its_deadline():
    sms = Card().sms
    assert grid_barrier_finishes(sms)
    competitor = hold_sms(1, 0.5)
    competitor.wait_until_holding()
    assert not grid_barrier_finishes(sms)
    torch.cuda.synchronize()
    assert not competitor.holding
    assert grid_barrier_finishes(sms)
    with pytest.raises(ValueError, match="count"):
        Competitor(sms + 1, 0.1)


def test_without_a_gpu_it_says_so(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["stress"]) == 1
    assert "sees no CUDA GPU" in capsys.readouterr().err


def test_a_kernel_that_ignores_headroom_is_reported():
    launches = [
        _stress.Launch("op", headroom, *kernel) for headroom in (2, 8) for kernel in (("wide", 130), ("small", 1))
    ]
    rows = _stress._footprints(launches, sms=132)
    assert [(row["kernel"], row["outcome"]) for row in rows] == [("wide", "ok"), ("wide", "TOO MANY")]
