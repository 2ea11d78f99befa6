"""The benchmark's logic, with tiny shapes and the CPU in place of the card. No test here judges a time."""

import json
import runpy
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import torch_ep
from torch_ep.cli import _bench, _layers
from torch_ep.cli._bench import latency, links, memory, one_rank, whole_model
from torch_ep.cli._layers import SHAPES, Shape
from torch_ep.cli._main import main
from torch_ep.cli._stock import WrongResultError, Yardstick, stock_moe

CHART = Path(__file__).parents[2] / "docs" / "draw_benchmark.py"
CPU = torch.device("cpu")


class PretendCard:
    """Runs every contender once, and says that the nth took n ms."""

    backend, device, name, sms, bytes_read_per_ms = "collective", CPU, "pretend", 132, 1e6

    def graph(self, run):
        return run

    def race(self, contenders):
        for run in contenders.values():
            run()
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


def bench(capsys, *arguments):
    status = main(["bench", "--json", *arguments])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("section", "rows"),
    [("forward", 6), ("training", 4), ("routing", 4), ("ranks", 2), ("copies", 4), ("scaling", 4), ("transformers", 4)],
)
def test_section(tiny, capsys, section, rows):
    if section == "transformers":
        pytest.importorskip("transformers")
    status, report = bench(capsys, "--only", section)
    assert (status, report["errors"], len(report["sections"][section])) == (0, {}, rows)


def test_skew_finds_the_busiest_rank(tiny, capsys):
    status, report = bench(capsys, "--only", "skew")
    rows = {row["routing"]: row["rows"] for row in report["sections"]["skew"]}
    assert (status, rows["granite layer 2"]) == (0, 10038)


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
    fp8, mxfp4 = report["sections"]["quantized"]
    assert (status, len(compiles), fp8["format"], mxfp4["format"]) == (0, 1, "fp8", "mxfp4")
    values = 3 * 64 * 32
    assert fp8["floor ms"] == pytest.approx(8 * (values + 2 * 4) / PretendCard.bytes_read_per_ms)
    assert mxfp4["floor ms"] == pytest.approx(8 * (values / 2 + values / 32) / PretendCard.bytes_read_per_ms)
    assert (fp8["speed-up"], mxfp4["speed-up"]) == (3.0, 1.5)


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
    assert main(["bench"]) == 1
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
    pulled = others_needed(8) if rows[0]["tokens"] == "fetched" else results
    assert rows[0]["NVLink MB"] == pytest.approx((pulled + results) * 2 * hidden / 1e6, rel=0.02)


def test_tokens_are_fetched_where_nvlink_is_the_limit_and_that_is_faster():
    (row,) = [row for row in links.model() if row["tokens"] == "fetched"]
    assert (row["shape"], row["ranks"], row["limit"]) == ("fine-7b", 8, "NVLink")
    assert row["fetching"] < row["layer ms, pulling"]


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
    assert "forward mixtral" in err
    chart = ElementTree.fromstring(runpy.run_path(str(CHART))["draw"](json.loads(results.read_text())))
    assert [element.text for element in chart].count("mixtral") == 2


@pytest.mark.gpu
def test_the_sections_that_only_a_gpu_can_run(capsys, monkeypatch):
    monkeypatch.setitem(SHAPES, "qwen3-30b-decode", Shape(32, 128, 64, 8, 2))
    monkeypatch.setattr(memory, "DEEPSEEK", Shape(64, 128, 64, 16, 2))
    monkeypatch.setattr(memory, "DOMAINS", {2: True, 4: False})
    monkeypatch.setattr(latency.cuda, "compile_seconds", lambda *shape: 0.0)  # It is slow, and needs no GPU.
    status, report = bench(capsys, "--only", "latency", "memory")
    assert (status, report["errors"]) == (0, {})
    assert report["sections"]["memory"][0]["kept for backward MiB"] == 64 * 2 * 128 * 2 / 2**20
