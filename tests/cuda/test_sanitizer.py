"""compute-sanitizer on every kernel. Run as a script, this file is the programs that it watches."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import torch_ep
from tests.balance.test_loans import cheap_prices
from tests.contract._kit import make, step
from tests.contract._setups import gin
from tests.rails import _loopback
from torch_ep.backends import cuda
from torch_ep.backends.cuda.config import SMALL_KERNELS
from torch_ep.backends.cuda.plans import on_chip
from torch_ep.testing import run_ranks

# Format, H and I. The quantised sizes end in short tiles and blocks.
LAYERS = [(None, 128, 64), ("fp8", 400, 208), ("mxfp4", 416, 160)]
KERNELS = {*SMALL_KERNELS, "forward", "forward_on_chip", "forward_fp8", "forward_fp4", "forward_fp4_fp8", "backward"}


def every_op(rank, ranks, ranks_per_domain, layers, tokens, biased=True, headroom=100, max_tokens=0, lends=False):
    """With `lends`, the experts have adapters, and all rows go to the first rank, which lends them."""

    def normal(*shape):
        return (0.1 * torch.randn(shape, device="cuda", dtype=torch.bfloat16)).requires_grad_()

    for kind, hidden, intermediate in layers:
        sizes = {"num_experts": 2 * ranks, "top_k": 3, "hidden": hidden, "max_tokens": max_tokens or tokens}
        sizes |= {"intermediate": intermediate} if lends else {}
        with torch_ep.ExpertGroup(**sizes, ranks_per_domain=ranks_per_domain, backend="cuda") as group:
            x, weights = normal(tokens - rank, hidden), normal(tokens - rank, 3)
            busy = 2 if lends else 2 * ranks - 1  # The last expert gets no rows.
            ids = torch.randint(-1, busy, weights.shape, device="cuda")
            matrices = normal(2, 2 * intermediate, hidden), normal(2, hidden, intermediate)
            if kind:
                matrices = [torch_ep.quantize(matrix, kind) for matrix in matrices]
            options = {"gate_up_bias": normal(2, 2 * intermediate), "down_bias": normal(2, hidden)} if biased else {}
            if lends:
                matrices = matrices if kind else [matrix.detach() for matrix in matrices]
                options["gate_up_lora"] = torch_ep.LoRA(normal(2, 20, hidden), normal(2, 2 * intermediate, 20))
                options["down_lora"] = torch_ep.LoRA(normal(2, 3, intermediate), normal(2, hidden, 3))
            y = torch_ep.mega_moe(x, ids, weights, *matrices, group, saved_rows=50, headroom=headroom, **options)
            assert not lends or group.computed_rows != group.expert_load.sum()
            if kind == "mxfp4":
                options |= {"fp8_activations": True}
                y = y + torch_ep.mega_moe(x, ids, weights, *matrices, group, headroom=headroom, **options)
            routed = torch_ep.dispatch(x, ids, weights, group, align=8)
            (y + torch_ep.combine(routed.rows, routed.handle, group, weights=routed.weights)).sum().backward()
            torch_ep.rail_barrier(group)
            group.check()
            assert x.grad.isfinite().all()


def in_one_process():
    with cuda.trace_sms() as launches:
        run_ranks(every_op, 1, 1, None, LAYERS[:1], 3000, how="phases", device="cuda")  # several chunks and windows
        run_ranks(every_op, 1, 1, None, LAYERS[:1], 300, False, how="phases", device="cuda")  # gathers its tokens
        with mock.patch.object(on_chip, "_pays", return_value=True):
            run_ranks(every_op, 1, 1, None, LAYERS[:1], 300, False, how="phases", device="cuda")
        run_ranks(every_op, 2, 2, None, LAYERS, 70, how="phases", device="cuda")
        all_but_one = torch.cuda.get_device_properties(0).multi_processor_count - 1
        run_ranks(every_op, 1, 1, None, LAYERS, 20, True, all_but_one, how="phases", device="cuda")
        run_ranks(every_op, 4, 4, 2, LAYERS[:1], 70, how="phases", device="cuda")
        with cheap_prices():
            run_ranks(every_op, 2, 2, None, LAYERS, 70, True, 100, 0, True, how="phases", device="cuda")
    missed = KERNELS - {name.removeprefix("ep_") for name, _ in launches}
    assert not missed, missed
    print("ran", sorted({name for name, _ in launches}))


def every_op_on_gin(rank):
    for setup in gin((2, 1)):
        problem = make(setup)
        # The sanitizer may hold up the plugin's copies while a kernel runs, so no kernel waits for one.
        with setup.paced_group(problem, pause=0.05) as group:
            result = step(group, problem.local(rank, "cuda"), path="both", capacity=400)
            group.check()
        assert result["x"].isfinite().all()
    return _loopback.counts()


def on_gin():
    counts = run_ranks(every_op_on_gin, 2, how="processes", device="cuda", process_backend="gloo")
    assert all(each["values"] and each["signals"] for each in counts), counts
    print("ran", counts)


@pytest.mark.gpu
def test_the_program_launches_every_kernel():
    """It also compiles them, with no sanitizer to slow that down."""
    in_one_process()


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
@pytest.mark.parametrize("program", ["in_one_process", "on_gin"])
def test_clean(program, tool):
    if program == "on_gin":
        _loopback.build()  # or skips
    options = [f"--tool={tool}", "--kernel-name=kns=ep_", "--report-api-errors=no", "--error-exitcode=3"]
    # synccheck ends the program when its table of barriers is full. A block has under 50, yet 512 places were too few.
    options += ["--target-processes=all", "--num-cuda-barriers=8192"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    # Without the cache, each tensor is an allocation of its own, whose bounds memcheck knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path}
    command = ["compute-sanitizer", *options, sys.executable, __file__, program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout[:4000] + done.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout and "ran [" in done.stdout


if __name__ == "__main__":
    globals()[sys.argv[1]]()
