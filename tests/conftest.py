import contextlib
import gc
import multiprocessing.forkserver
import os
import sys
from unittest import mock

# CUDA reads this once, when it starts. Ranks on streams need a hardware queue each.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
# Inductor then writes scalar C++, which compiles in half the time, and does not probe g++ in every process.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

import pytest
import torch

from tests.contract._setups import Runner
from tests.emulator import Emulated, emulated
from torch_ep.testing import run_ranks
from torch_ep.testing._processes import Pool

pytest.register_assert_rewrite("tests.contract._kit")

MAX_IDLE_PROCESSES = 16
HUGGING_FACE = "transformers.modeling_utils", "transformers.generation.utils", "peft", "trl.trainer.sft_trainer"
# The order in which pytest-xdist hands files out, so that no worker is left with a long one at the end.
SLOW_FIRST = "tests/cuda/", "tests/training/", "tests/contract/", "tests/ops/", "tests/test_", "tests/integrations/"


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist sorts the files by their number of tests


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: [not item.nodeid.startswith(prefix) for prefix in SLOW_FIRST])
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def pytest_collection_finish():
    gc.freeze()  # Every full collection would walk all that has been imported.


@pytest.fixture(scope="session")
def forks():
    """A start method whose processes have torch imported already. They all get the environment as it is now."""
    # These take each rank seconds to import, and look for a GPU as they do.
    wanted = "tests.integrations._models" in sys.modules and torch.version.cuda is None
    multiprocessing.set_forkserver_preload([*(HUGGING_FACE if wanted else ()), "tests._preload"])
    # With 32 queues each, one GPU runs out of room for processes at about twenty.
    with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="8"):
        multiprocessing.forkserver.ensure_running()
    return "forkserver"


@pytest.fixture(scope="session")
def ranks(forks):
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
        pools[key] = Pool(*key, forks) if pool is None or pool.closed else pool
        return pools[key].run(fn, args, timeout)

    yield run
    for pool in pools.values():
        pool.close()


@pytest.fixture
def on(request, ranks):
    """The setup that `over(...)` chose. `on(fn, *args)` gives each rank's `fn(rank, setup, *args)`."""
    with emulated() if isinstance(request.param, Emulated) else contextlib.nullcontext():
        yield Runner(request.param, ranks)
