"""When kernels are compiled, and how ranks share the result."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import torch_ep
from torch_ep.backends import cuda
from torch_ep.backends.cuda.runtime.compile import Source, compile_cubin


def test_ranks_that_compile_at_once_leave_one_whole_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = Source.of("plan.cu")
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        (cubin,) = set(pool.map(compile_cubin, [source] * 3, ["sm_90a"] * 3))
    (entry,) = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert entry.read_bytes() == cubin
    entry.write_bytes(cubin + b"from the cache")
    assert compile_cubin(source, "sm_90a").endswith(b"from the cache")


def _layer(tokens, experts=8, top_k=2):
    def normal(*shape):
        return 0.1 * torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    ids = torch.randint(experts, (tokens, top_k), device="cuda")
    return normal(tokens, 128), ids, normal(tokens, top_k), normal(experts, 128, 128), normal(experts, 128, 64)


@pytest.mark.gpu
def test_no_kernel_is_compiled_for_another_token_count_top_k_or_headroom():
    def step(tokens, headroom, **sizes):
        x, *rest = _layer(tokens, **sizes)
        torch_ep.mega_moe(x.requires_grad_(), *rest, headroom=headroom).sum().backward()

    step(5000, 2)
    loaded = cuda.compiled_count()
    for i in range(50):
        step(3 * i * i, i, experts=4 + i, top_k=1 + i % 4)
    assert cuda.compiled_count() == loaded
