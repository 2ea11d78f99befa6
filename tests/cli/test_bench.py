"""The benchmark's logic, with tiny shapes and the CPU in place of the card. No test here judges a time."""

import importlib.machinery
import json
import runpy
import sys
import time
from pathlib import Path
from types import ModuleType, SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import torch_ep
from torch_ep.cli import _bench, _layers
from torch_ep.cli._bench import (
    compiling,
    latency,
    links,
    memory,
    nvlink,
    one_rank,
    peers,
    stopwatch,
    warm_up,
    whole_model,
)
from torch_ep.cli._bench.lineup import Lineup
from torch_ep.cli._card import Card, Reading
from torch_ep.cli._layers import SHAPES, Shape
from torch_ep.cli._main import main
from torch_ep.cli._stock import WrongResultError, Yardstick, stock_moe

CHART = Path(__file__).parents[2] / "docs" / "draw_benchmark.py"
CPU = torch.device("cpu")


class PretendCard:
    """Runs every contender once, and says that the nth took n ms."""

    backend, device, name, sms, bytes_read_per_ms = "collective", CPU, "pretend", 132, 1e6

    def __init__(self, seconds):
        self.readings = []

    def graph(self, run):
        return run

    def race(self, contenders, case=""):
        for name, run in contenders.items():
            run()
            self.readings.append(Reading(case, name, 1500, 700))
        return {name: float(place) for place, name in enumerate(contenders, 1)}

    def peak_mib(self, run):
        run()
        return 1.0

    kept_mib = peak_mib


@pytest.fixture
def tiny(monkeypatch):
    for name in SHAPES:
        monkeypatch.setitem(SHAPES, name, Shape(32, 32, 16, 8, 2))
    monkeypatch.setattr(one_rank, "GRANITE", _layers.GRANITE._replace(hidden=16, intermediate=8))
    monkeypatch.setattr(one_rank, "compiled_stock_moe", lambda: stock_moe)
    model = {"vocab_size": 64, "hidden_size": 32, "head_dim": 8, "moe_intermediate_size": 16, "num_experts": 8}
    monkeypatch.setattr(whole_model, "QWEN3_30B", whole_model.QWEN3_30B | model | {"num_hidden_layers": 2})
    monkeypatch.setattr(whole_model, "TRAINING_BATCH", (2, 16))
    monkeypatch.setattr(whole_model, "DECODE_BATCH", (4, 8))
    monkeypatch.setattr(_bench, "why_no_card", lambda: None)
    monkeypatch.setattr(_bench, "Card", PretendCard)
    monkeypatch.setattr(warm_up, "compile_side_by_side", lambda card, jobs: None)


def bench(capsys, *arguments):
    status = main(["bench", "--json", *arguments])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("section", "rows"),
    [
        ("forward", 12),
        ("training", 4),
        ("micro-batches", 2),
        ("routing", 4),
        ("ranks", 2),
        ("copies", 4),
        ("scaling", 4),
        ("transformers", 4),
    ],
)
def test_section(tiny, capsys, section, rows):
    if section == "transformers":
        pytest.importorskip("transformers")
    status, report = bench(capsys, "--only", section)
    assert (status, report["errors"], len(report["sections"][section])) == (0, {}, rows)


def test_a_call_takes_the_slowest_rank_of_each_stage():
    assert stopwatch.side_by_side([[[1, 5], [2, 2, 2]], [[3, 4], [1, 7, 1]]]) == [8, 11]


def test_shapes_select_rows_and_decode_has_a_floor(tiny, capsys):
    _, report = bench(capsys, "--only", "forward", "training", "--shapes", "qwen3-30b-decode")
    (row,) = report["sections"]["forward"]
    assert report["sections"]["training"] == []
    assert row["floor ms"] == pytest.approx(8 * 3 * 32 * 16 * 2 / PretendCard.bytes_read_per_ms)
    assert row["speed-up"] == row["stock compiled ms"] / row["torch_ep ms"]


@pytest.mark.parametrize("sections", [["quantized"], ["forward", "quantized"]])
def test_quantized_has_a_floor_of_its_own_bytes_and_one_baseline(tiny, capsys, monkeypatch, sections):
    monkeypatch.setitem(SHAPES, "qwen3-30b-decode", Shape(32, 64, 32, 8, 2))
    compiles = []
    monkeypatch.setattr(one_rank, "compiled_stock_moe", lambda: compiles.append(None) or stock_moe)
    status, report = bench(capsys, "--only", *sections, "--shapes", "qwen3-30b-decode")
    fp8, mxfp4, mixed = report["sections"]["quantized"]
    assert (status, len(compiles), fp8["format"], mxfp4["format"]) == (0, 1, "fp8", "mxfp4")
    assert (mixed["format"], mixed["floor ms"]) == ("mxfp4+fp8", mxfp4["floor ms"])
    values = 3 * 64 * 32
    assert fp8["floor ms"] == pytest.approx(8 * (values + 2 * 4) / PretendCard.bytes_read_per_ms)
    assert mxfp4["floor ms"] == pytest.approx(8 * (values / 2 + values / 32) / PretendCard.bytes_read_per_ms)
    assert fp8["speed-up"] == mxfp4["speed-up"] == (3.0 if "forward" in sections else 1.0)


def test_only_the_chosen_contenders_run(tiny, capsys, monkeypatch):
    monkeypatch.setitem(SHAPES, "mixtral", Shape(32, 64, 32, 8, 2))
    status, report = bench(capsys, "--only", "forward", "quantized", "--shapes", "mixtral", "--contenders", "bare-bmm")
    assert status == 0
    assert report["readings"]["forward"] == [
        {"case": "mixtral", "contender": name, "mhz": 1500, "watts": 700} for name in ("bare bmm", "torch_ep")
    ]
    cases = [reading["case"] for reading in report["readings"]["quantized"]]
    assert cases == ["mixtral fp8", "mixtral mxfp4", "mixtral mxfp4+fp8"]
    assert not any("speed-up" in row for rows in report["sections"].values() for row in rows)


def test_one_token_goes_through_all_experts_and_is_timed_per_call(tiny, capsys, monkeypatch):
    monkeypatch.setitem(SHAPES, "qwen3-30b-t1", shape := Shape(1, 64, 32, 8, 2))
    layers = one_rank.in_turn(_layers.random_layer(shape, CPU))
    assert sorted(torch.cat([layer.ids for layer in layers]).flatten().tolist()) == list(range(8))
    _, report = bench(capsys, "--only", "forward", "quantized", "--shapes", "qwen3-30b-t1", "--contenders")
    assert [row["torch_ep ms"] for rows in report["sections"].values() for row in rows] == [1 / 4] * 4


class ThrottlingGpu:
    """A GPU and a host in made-up time. Work takes twice as long once the card has been busy for half a second."""

    def __init__(self):
        self.now = self.free_at = 0.0

    def run(self):
        self.free_at = max(self.now, self.free_at) + (0.001 if self.free_at < 0.5 else 0.002)

    def event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: 1e3 * (end.at - event.at))
        event.record = lambda: setattr(event, "at", self.free_at)
        event.synchronize = lambda: setattr(self, "now", max(self.now, event.at))
        return event

    def mhz(self):
        return 2000 if self.now < 0.5 else 1000

    def watts(self):
        return 700 * min(self.now, 1)


def test_a_contender_is_timed_once_the_card_has_settled(monkeypatch):
    gpu, card = ThrottlingGpu(), Card.__new__(Card)
    vars(card).update(readings=[], seconds=1.0, _meter=gpu)
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(time, "perf_counter", lambda: gpu.now)
    assert card.race({"someone": gpu.run}, "case") == {"someone": pytest.approx(2.0)}
    assert card.readings == [Reading("case", "someone", 1000, 700)]
    assert 2.0 < gpu.now < 2.4


def install(monkeypatch, name, **attributes):
    module = ModuleType(name)
    vars(module).update(attributes, __spec__=importlib.machinery.ModuleSpec(name, None))
    monkeypatch.setitem(sys.modules, name, module)


def test_peers_are_checked_and_one_that_fails_loses_only_its_own_figure(tiny, capsys, monkeypatch):
    def grouped_gemm(rows, matrices, out, expert_of_row):
        rows, matrices = (torch_ep.dequantize(torch_ep.Quantized(*pair)) for pair in (rows, matrices))
        out.copy_(torch.einsum("rk,rnk->rn", rows, matrices[expert_of_row.long()]))
        out[expert_of_row < 0] = torch.nan

    monkeypatch.setitem(SHAPES, "mixtral", Shape(32, 64, 32, 8, 2))
    functions = {"m_grouped_fp8_gemm_nt_contiguous": grouped_gemm, "get_mk_alignment_for_contiguous_layout": lambda: 4}
    install(monkeypatch, "deep_gemm", **functions)
    install(monkeypatch, "sonicmoe", moe_general_routing_inputs=lambda x, **others: (x, None))
    install(monkeypatch, "sonicmoe.enums", ActivationType=SimpleNamespace(SWIGLU="swiglu"))
    monkeypatch.setitem(sys.modules, "humming", None)  # not installed
    status, report = bench(capsys, "--only", "forward", "quantized", "--shapes", "mixtral", "--peers", "--contenders")
    assert status == 1
    assert list(report["errors"]) == ["forward mixtral, SonicMoE"]
    assert "SonicMoE: the output is off by" in report["errors"]["forward mixtral, SonicMoE"]
    timed = [[name for name in row if name.endswith(" ms")] for rows in report["sections"].values() for row in rows]
    ours, floor = "torch_ep ms", "floor ms"
    assert timed == [[ours, floor], [ours, "DeepGEMM GEMMs ms", floor], [ours, floor], [ours, floor]]


def test_rows_are_padded_to_whole_blocks():
    slots, experts = peers.padded_rows(torch.tensor([[3, 0], [0, 3], [0, 1]]), block=2)
    assert slots.tolist() == [1, 2, 4, 6, 5, 6, 0, 3]
    assert experts.tolist() == [0, 0, 1, 3]


def test_the_warm_up_makes_the_calls_of_each_section(monkeypatch):
    monkeypatch.setattr(warm_up, "compiled_stock_moe", lambda: stock_moe)
    shapes = Shape(32, 64, 32, 8, 2), Shape(1, 64, 32, 8, 2)
    lineup, tokens = Lineup(["stock compiled", "Humming"], peers=False), []
    monkeypatch.setitem(peers.GEMMS, "mxfp4", ("Humming", lambda *_: lambda x, ids, weights: tokens.append(len(x))))
    jobs = {job for shape in shapes for name in ("forward", "quantized") for job in warm_up.jobs(name, shape, lineup)}
    assert len(jobs) == 8  # stock and the peer for each T, and the four forward kernels
    for job in [*jobs, *warm_up.jobs("training", shapes[0], lineup)]:
        warm_up._call_once(job, CPU)
    assert sorted(tokens) == [1, 32]


def test_no_token_count_and_no_address_is_timed_twice(monkeypatch):
    monkeypatch.setattr(latency, "HOST_CALLS", 2)
    calls = latency._Calls(Shape(32, 32, 16, 8, 2), CPU)
    layers = calls.series(latency.NEW_MATRICES) + calls.series(latency.NEW_MATRICES)
    assert len({len(layer.x) for layer in layers}) == len(layers) == 16
    assert len({tensor.data_ptr() for layer in layers for tensor in layer}) == 5 * 16


def test_a_wrong_quantized_result_is_not_timed(tiny, capsys, monkeypatch):
    monkeypatch.setitem(SHAPES, "mixtral", Shape(32, 64, 32, 8, 2))
    right = torch_ep.mega_moe
    monkeypatch.setattr(torch_ep, "mega_moe", lambda *layer, headroom: 1.05 * right(*layer))
    status, report = bench(capsys, "--only", "quantized", "--shapes", "mixtral")
    assert (status, report["sections"]["quantized"]) == (1, [])
    assert "fp8: the output is off by" in report["errors"]["quantized mixtral"]


def test_a_wrong_result_is_not_timed_and_the_rest_still_runs(tiny, capsys, monkeypatch):
    monkeypatch.setattr(torch_ep, "mega_moe", lambda *layer, headroom: 1.05 * stock_moe(*layer))
    status, report = bench(capsys, "--only", "forward", "copies", "--shapes", "mixtral")
    assert status == 1
    assert report["sections"]["forward"] == []
    assert "torch_ep: the output is off by" in report["errors"]["forward mixtral"]
    assert len(report["sections"]["copies"]) == 4


@pytest.mark.parametrize("factor", [1.05, torch.nan])
def test_the_yardstick_names_a_wrong_gradient(factor):
    layer = _layers.random_layer(Shape(32, 32, 16, 8, 2), CPU)
    grad = torch.randn_like(layer.x)
    *right, d_down = _layers.train(stock_moe, _layers.trainable(layer), grad)
    with pytest.raises(WrongResultError, match="the gradient of down"):
        Yardstick(layer, grad).check("someone", *right, d_down * factor)


def test_without_a_gpu_only_the_model_is_printed(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", "--only", "forward", "links"]) == 1
    out, err = capsys.readouterr()
    assert "sees no CUDA GPU" in err
    assert "A MODEL" in out
    assert "## forward" not in out
    assert main(["bench", "--only", "links"]) == 0


@pytest.mark.parametrize("name", links.MODELS)
def test_the_link_model_agrees_with_counting(name):
    tokens, hidden, _, experts, top_k = links.MODELS[name]
    ids = _layers.random_layer(Shape(tokens, 8, 8, experts, top_k), CPU).ids
    rows = [row for row in links.model() if row["shape"] == name]
    assert len(rows) >= 5

    def others_needed(parts):
        return sum(len(set(token) - {0}) for token in (ids // (experts // parts)).tolist())

    for row in rows:
        crossings = others_needed(row["ranks"] // links.RANKS_PER_DOMAIN)
        assert row["network MB"] == pytest.approx(2 * crossings * 2 * hidden / 1e6, rel=0.02)
    results = int((ids >= experts // 8).sum())
    assert rows[0]["NVLink MB"] == pytest.approx((others_needed(8) + results) * 2 * hidden / 1e6, rel=0.02)


def test_compiling_is_timed_past_the_cache(capsys, monkeypatch):
    compiled = []
    monkeypatch.setattr(_bench, "why_no_card", lambda: "there is none")
    monkeypatch.setattr(
        compiling, "compile_together", lambda sources, report: compiled.append([s.file for s in sources])
    )
    status, report = bench(capsys, "--only", "compiling")
    assert (status, len(report["sections"]["compiling"])) == (0, 2)
    assert compiled == [["forward.cu"], ["forward.cu", "backward.cu"]]


def test_scratch_leaves_out_outputs_and_other_ranks():
    events = [
        ("alloc", 1, 100, "forward"),  # Scratch, at an address that an output gets later.
        ("alloc", 2, 5000, ""),
        ("alloc", 3, 20, "forward"),
        ("free_requested", 1, 100, "forward"),
        ("alloc", 1, 900, "forward"),
        ("alloc", 4, 7, "backward"),
    ]
    trace = [dict(zip(("action", "addr", "size", "user_metadata"), event, strict=True)) for event in events]
    assert memory.peak_scratch(trace, "forward", outputs={1}) == 120
    assert memory.peak_scratch(trace, "backward", outputs={1}) == 7


def test_tables_json_and_chart(tiny, capsys, tmp_path):
    results = tmp_path / "results.json"
    assert main(["bench", "--only", "forward", "training", "--shapes", "mixtral", "--json", str(results)]) == 0
    out, err = capsys.readouterr()
    assert "| mixtral " in out
    assert "1500 MHz, 700 W" in out
    assert "forward mixtral" in err
    chart = ElementTree.fromstring(runpy.run_path(str(CHART))["draw"](json.loads(results.read_text())))
    assert [element.text for element in chart].count("mixtral") == 2


@pytest.mark.gpu
def test_the_sections_that_only_a_gpu_can_run(capsys, monkeypatch):
    monkeypatch.setitem(SHAPES, "qwen3-30b-decode", Shape(32, 128, 64, 8, 2))
    monkeypatch.setattr(memory, "DEEPSEEK", Shape(64, 128, 64, 16, 2))
    monkeypatch.setattr(memory, "DOMAINS", {2: True, 4: False})
    monkeypatch.setitem(SHAPES, "qwen3-30b-t1", Shape(1, 128, 64, 8, 2))
    monkeypatch.setattr(nvlink, "SHAPES", {"tiny": Shape(64, 128, 64, 16, 4)})
    sections = "forward", "latency", "barrier", "memory", "nvlink"
    status, report = bench(capsys, "--only", *sections, "--shapes", "qwen3-30b-t1", "--contenders", "--seconds", "0.3")
    assert (status, report["errors"]) == (0, {})
    (reading,) = report["readings"]["forward"]
    assert min(reading["mhz"], reading["watts"]) > 10
    assert len(report["sections"]["latency"]) == 12
    assert [row["pulled, by once a token"] for row in report["sections"]["nvlink"]] == [1, 1]
    assert report["sections"]["memory"][0]["kept for backward MiB"] == 64 * 2 * 128 * 2 / 2**20
