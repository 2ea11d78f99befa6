import pytest
import torch

from torch_ep.testing._processes import Pool


@pytest.fixture(scope="package")
def ranks():
    """Processes of these tests' own, forked from this one, since importing torchtitan takes as long as several jobs."""
    pools = {}

    def run(fn, world_size, *args):
        if world_size not in pools or pools[world_size].closed:
            pools[world_size] = Pool(world_size, "cpu", "gloo", "spawn" if torch.cuda.is_available() else "fork")
        return pools[world_size].run(fn, args, 300)

    yield run
    for pool in pools.values():
        pool.close(patience=0)  # A fork holds both ends of its pipe, and so never sees it close.
