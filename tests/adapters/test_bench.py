"""The benchmark's section, with tiny shapes and the CPU in place of the card."""

import pytest
import torch

import torch_ep
from tests.cli.test_bench import PretendCard
from torch_ep.cli._bench import adapters, warm_up
from torch_ep.cli._bench.lineup import Lineup
from torch_ep.cli._layers import SHAPES, Shape
from torch_ep.cli._stock import WrongResultError

LINEUP = Lineup(["stock compiled"], peers=False)


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setitem(SHAPES, "tiny", Shape(32, 64, 32, 4, 2))
    monkeypatch.setattr(adapters, "compiled_merged_moe", lambda: adapters.merged_moe)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_format_is_set_against_its_own_frozen_experts(device):
    card = PretendCard(1)
    card.device = torch.empty(0, device=device).device
    rows = list(adapters.adapters(card, "tiny", LINEUP))
    assert [(row["format"], row["multiple of frozen"], row.get("speed-up")) for row in rows] == [
        ("bfloat16", 2, 2),
        ("fp8", 2, None),
        ("mxfp4", 2, None),
    ]


@pytest.mark.parametrize("kind", ["bfloat16", "fp8"])
def test_a_result_with_a_wrong_adapter_is_not_timed(monkeypatch, kind):
    right = torch_ep.mega_moe

    def wrong(*layer, down_lora=None, **options):
        if down_lora is not None and isinstance(layer[3], torch_ep.Quantized) == (kind == "fp8"):
            down_lora = down_lora._replace(scale=1.0)
        return right(*layer, down_lora=down_lora, **options)

    monkeypatch.setattr(torch_ep, "mega_moe", wrong)
    with pytest.raises(WrongResultError, match=f"adapters, {kind}: the output is off by"):
        list(adapters.adapters(PretendCard(1), "tiny", LINEUP))


def test_the_warm_up_makes_each_contenders_call(monkeypatch):
    calls, right = [], torch_ep.mega_moe
    monkeypatch.setattr(torch_ep, "mega_moe", lambda *layer, **rest: calls.append(rest) or right(*layer, **rest))
    for job in warm_up.jobs("adapters", SHAPES["tiny"], LINEUP):
        warm_up._call_once(job, torch.device("cpu"))
    assert ["down_lora" in call for call in calls] == [False, True] * 3
