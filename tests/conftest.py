import os
from unittest import mock

# CUDA reads this once, when it starts. Ranks on streams need a hardware queue each.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import pytest
import torch

from torch_ep.testing import run_ranks
from torch_ep.testing._processes import Pool

MAX_IDLE_PROCESSES = 16


def pytest_configure(config):
    config.addinivalue_line("markers", "xdist_group(name): with --dist loadgroup, these tests share a worker")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session")
def ranks():
    """`run_ranks`, except that processes live on between calls. A failure replaces them."""
    pools = {}  # least recently used first

    def run(fn, world_size, *args, how="processes", device="cpu", process_backend=None, timeout=300.0):
        if how != "processes":
            return run_ranks(
                fn, world_size, *args, how=how, device=device, process_backend=process_backend, timeout=timeout
            )
        key = world_size, device, process_backend or {"cpu": "gloo", "cuda": "nccl"}[device]
        pool = pools.pop(key, None)
        while pools and world_size + sum(size for size, _, _ in pools) > MAX_IDLE_PROCESSES:
            pools.pop(next(iter(pools))).close()
        # With 32 queues each, one GPU runs out of room for processes at about twenty.
        with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="8"):
            pools[key] = Pool(*key) if pool is None or pool.closed else pool
        return pools[key].run(fn, args, timeout)

    yield run
    for pool in pools.values():
        pool.close()
