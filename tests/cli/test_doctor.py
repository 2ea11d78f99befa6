import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_ep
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
