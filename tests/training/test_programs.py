"""The demo and the training example, as users start them."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import torch_ep
from examples import train
from tests.training import _model as m
from torch_ep.cli import _demo
from torch_ep.cli._main import main

TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def python(*arguments, environment=NO_GPU):
    root = Path(__file__).parents[2]
    environment = {**os.environ, "PYTHONPATH": str(root), **environment}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=root, env=environment, capture_output=True, text=True, timeout=500
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+) loss (\S+)", output)}


def assert_demo(output, ranks, backend):
    assert output.count(f"ranks: {ranks} ") == output.count(f"back end: {backend}\n") == 1
    assert re.search(r"error against one process in float64: \d\.\de-0\d\n", output)
    assert re.search(r"tokens per second: [1-9]", output)
    assert losses(output)[20] < losses(output)[1] / 2


def test_the_demo_starts_two_ranks_without_a_gpu():
    assert_demo(python("-m", "torch_ep", "demo", "--steps=20"), 2, "collective")


@pytest.mark.exhaustive
def test_the_demo_under_torchrun():
    assert_demo(python(*TORCHRUN, "-m", "torch_ep", "demo", "--steps=20", "--no-compile"), 2, "collective")


@pytest.mark.exhaustive
def test_the_demo_needs_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    output = python("-m", "torch_ep", "demo", "--steps=20")
    assert "no-such-compiler was not found" in output
    assert_demo(output, 2, "collective")


@pytest.mark.gpu
def test_the_demo_on_the_kernels():
    assert_demo(python("-m", "torch_ep", "demo", "--ranks=4", "--steps=20", environment={}), 4, "cuda")


@pytest.mark.parametrize("option", ["--ranks", "--steps"])
def test_the_demo_refuses_a_zero(option):
    with pytest.raises(SystemExit, match=f"{option} must be at least ., got 0"):
        main(["demo", option, "0"])


def example(rank, *arguments):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as under torchrun, so that sums run in the same order
    torch.compiler.reset()
    # The demo is what tests Inductor.
    with torch.compiler.set_stance(force_backend="aot_eager"), contextlib.redirect_stdout(io.StringIO()) as output:
        train.train(train.arguments().parse_args(arguments), torch.device("cpu"))
    torch.set_num_threads(threads)
    return output.getvalue()


@pytest.mark.exhaustive
def test_the_example_resumes_in_a_new_process(ranks, tmp_path):
    first = losses(ranks(example, 2, "--steps=6", f"--save={tmp_path}", "--save-every=3")[0])
    assert first[6] < first[1]
    command = *TORCHRUN, "examples/train.py", "--steps=6", "--no-compile", "--resume", tmp_path / "step-3"
    second = losses(python(*command, environment=NO_GPU | {"OMP_NUM_THREADS": "1"}))
    assert second == {step: first[step] for step in (4, 5, 6)}


@contextlib.contextmanager
def bad_id_in_the_second_step(rank):
    """On rank 1. Yields, for each optimizer step that was taken, whether the weights were finite after it."""
    forward, calls, finite = torch_ep.nn.Experts.forward, [], []

    def spoiled(experts, x, ids, weights):
        calls.append(None)
        return forward(experts, x, ids + 99 * (rank == 1 and len(finite) == 1 and len(calls) < 7), weights)

    def record(optimizer, args, kwargs):
        finite.append(all(weight.to_local().isfinite().all() for weight in optimizer.param_groups[0]["params"]))

    with mock.patch.object(torch_ep.nn.Experts, "forward", spoiled), register_optimizer_step_post_hook(record):
        yield finite


def demo_with_a_fault(rank, device):
    with bad_id_in_the_second_step(rank) as finite, pytest.raises(torch_ep.RoutingError, match="rank 1"):
        _demo.train(rank, device, steps=3, compiled=False)
    return finite


def test_a_fault_stops_the_demo_before_the_weights_move(ranks):
    assert m.on_ranks(ranks, demo_with_a_fault, "cpu") == [[True]] * m.RANKS


def example_with_a_fault(rank, device):
    arguments = train.arguments().parse_args(["--replicate=2", "--steps=4", "--no-compile"])
    with bad_id_in_the_second_step(rank) as finite, contextlib.redirect_stdout(io.StringIO()) as output:
        train.train(arguments, torch.device(device))
    return finite, output.getvalue()


@pytest.mark.parametrize("device", m.DEVICES)
def test_the_example_skips_a_failed_step_and_trains_on(ranks, device):
    finite, outputs = zip(*m.on_ranks(ranks, example_with_a_fault, device), strict=True)
    assert finite == ([True] * 3,) * m.RANKS
    assert "step 2 skipped: rank 1 passed expert id" in outputs[0]
    assert list(losses(outputs[0])) == [1, 3, 4]
