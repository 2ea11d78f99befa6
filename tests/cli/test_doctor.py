import contextlib
import io
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import torch_ep
from tests.contract._hardware import Hardware, made_up
from torch_ep.cli._main import main


def test_alone(capsys):
    assert main(["doctor", "--hidden", "2048", "--num-experts", "128", "--world-size", "4"]) == 0
    out = capsys.readouterr().out
    size = torch_ep.workspace_bytes(world_size=4, num_experts=128, top_k=8, hidden=2048, max_tokens=4096)
    assert f"workspace  {size / 2**20:.0f} MiB" in out
    assert f"torch {torch.__version__}" in out
    assert re.search("back end +" + ("cuda" if torch.cuda.is_available() else "collective.*sees no CUDA GPU"), out)
    assert "self-test  passed" in out


def test_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "torch_ep", "doctor"]
    out = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True, timeout=300)
    assert "2 rank(s), as 1 domain(s) of 2" in out
    assert out.count("self-test  passed") == 1


def _examined(rank, hardware):
    with (
        made_up(hardware, rank),
        mock.patch("torch.cuda.is_available", lambda: False),
        mock.patch("torch.cuda.get_device_capability", lambda: (9, 0)),
        mock.patch("torch.distributed.destroy_process_group"),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(out),
    ):
        return main(["doctor"]), out.getvalue()


@pytest.mark.parametrize(
    ("hardware", "status", "finding"),
    [
        (Hardware(links="xxyy"), 0, r"2 domain\(s\) of 2\n.*\nwarning +torch_ep uses domains of 2 .*device ordinal"),
        (Hardware(broken="compile"), 0, "back end +collective, .*compiling failed on rank 1: .*cannot compile"),
        (Hardware(gpus="0000"), 1, "FAILED on rank 0: .*torch.cuda.set_device"),
    ],
)
def test_it_gives_a_groups_reasons_without_a_traceback(ranks, hardware, status, finding):
    statuses, outputs = zip(*ranks(_examined, 4, hardware), strict=True)
    assert statuses == (status,) * 4, outputs
    assert re.search(finding, outputs[0]) and "Traceback" not in "".join(outputs)


def test_an_impossible_model_is_refused(capsys):
    assert main(["doctor", "--world-size", "3"]) == 2
    assert re.search("num_experts.*256", capsys.readouterr().err)


@pytest.mark.parametrize("op", ["mega_moe", "combine"])
def test_the_self_test_can_fail(capsys, monkeypatch, op):
    right = getattr(torch_ep, op)
    monkeypatch.setattr(torch_ep, op, lambda *arguments: 1.05 * right(*arguments))
    assert main(["doctor"]) == 1
    out, err = capsys.readouterr()
    assert "passed" not in out
    assert re.search(f"FAILED on rank 0: .*{op}", err)
