"""Domains follow what can be mapped, and what fails on one rank makes all ranks fall back."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.contract._hardware import Hardware, made_up
from tests.contract._kit import check, make, step, to_cpu
from tests.contract._setups import gloo, over, processes
from torch_ep import _connect, _topology
from torch_ep._compat import symmetric_memory
from torch_ep.backends import cuda
from torch_ep.testing._processes import Pool


def _run(rank, setup, problem, **settings):
    """The back end, the ranks per domain, a step's results, and what the user was told."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with setup.group(problem, **{"backend": "auto"} | settings) as group:
            for _ in range(2):
                result = to_cpu(step(group, problem.local(rank, setup.device)))
            group.check()
            backend, size = group._backend, group._config.ranks_per_domain
    if (setup.device, backend.name) == ("cpu", "cuda") and size > 1:
        assert backend.addresses == [(1000 + peer) * (peer // size == rank // size) for peer in range(setup.size)]
    return backend.name, size, result, [str(each.message) for each in seen if "torch_ep" in str(each.message)]


def _expect(on, problem, outcomes, backend, size, told):
    backends, sizes, results, messages = zip(*outcomes, strict=True)
    assert set(backends) == {backend} and set(sizes) == {size}, messages
    for each in messages:
        assert len(each) == (told is not None) and all(told in message for message in each), each
    check(on, problem, results)


def _on_hardware(rank, setup, problem, hardware, settings):
    before = dict(os.environ)
    with made_up(hardware, rank):
        try:
            outcome = _run(rank, setup, problem, **settings)
        except ValueError as error:
            return str(error)
        assert dict(os.environ) == before | hardware.environment
        return outcome


CASES = {
    "equal indices": (Hardware(), None, "cuda", 4, None),
    "one GPU on purpose": (
        Hardware(gpus="0000", environment={symmetric_memory.SHARED_GPU: "1"}),
        None,
        "cuda",
        4,
        None,
    ),
    "two hosts": (Hardware(hosts="aabb"), None, "cuda", 2, None),
    "no peer access": (Hardware(links="wxyz"), None, "cuda", 1, "invalid device ordinal"),
    "bridged pairs": (Hardware(links="xxyy"), None, "cuda", 2, "domains of 2 ranks"),
    "uneven hosts": (Hardware(hosts="aaab"), None, "cuda", 1, "'a' on ranks 0, 1, 2; 'b' on rank 3"),
    "a rack": (Hardware(hosts="aabb", racks="rrrr"), None, "cuda", 4, None),
    "two racks": (Hardware(hosts="abcd", racks="rrss", links="xxyy"), None, "cuda", 2, None),
    "a rack that cannot map": (Hardware(hosts="aabb", racks="rrrr", links="xxyy"), None, "cuda", 2, "domains of 2"),
    "small domains on request": (Hardware(links="wxyz"), 1, "cuda", 1, None),
    "a request that cannot be mapped": (Hardware(links="xxyy"), 4, "collective", 4, "invalid device ordinal"),
    "a request across hosts": (Hardware(hosts="aabb"), 4, "collective", 4, "cannot map each other's memory"),
    "a compile fails": (Hardware(broken="compile"), None, "collective", 4, "compiling failed on rank 1: Runtime"),
    "a mapping fails": (Hardware(broken="map"), None, "cuda", 1, "4 ranks failed on rank 1: RuntimeError: cannot map"),
    "no memory": (Hardware(broken="allocate"), None, "collective", 4, "memory failed on rank 1: RuntimeError"),
    "opening fails": (Hardware(hosts="aabb", broken="open"), None, "collective", 2, "workspace failed on rank 1"),
    "NVSHMEM": (Hardware(backend="NVSHMEM"), None, "collective", 4, "set to its NVSHMEM back end"),
    "NCCL": (Hardware(backend="NCCL", collectives="nccl"), None, "cuda", 4, None),
    "NCCL on two hosts": (
        Hardware(hosts="aabb", backend="NCCL", collectives="nccl"),
        None,
        "collective",
        2,
        "one host",
    ),
    "NCCL under gloo": (Hardware(backend="NCCL"), None, "collective", 4, "need an NCCL process group"),
}


@over(gloo(4))
@pytest.mark.parametrize("case", CASES)
def test_a_group_works_or_says_why_it_is_slower(on, case):
    hardware, ranks_per_domain, *expected = CASES[case]
    problem = make(on)
    _expect(on, problem, on(_on_hardware, problem, hardware, {"ranks_per_domain": ranks_per_domain}), *expected)


@over(gloo(4))
@pytest.mark.parametrize(
    ("hardware", "backend", "message"),
    [
        (Hardware(gpus="0121"), "auto", "ranks 1, 3 are on one GPU (GPU-1 on a); call torch.cuda.set_device("),
        (Hardware(gpus="0000", collectives="nccl"), "collective", "ranks 0, 1, 2, 3 are on one GPU"),
        (Hardware(broken="compile"), "cuda", "cannot serve: compiling failed on rank 1: RuntimeError: cannot compile"),
    ],
)
def test_every_rank_refuses(on, hardware, backend, message):
    assert all(message in text for text in on(_on_hardware, make(on), hardware, {"backend": backend}))


def _one_without_a_compiler(rank, setup, problem):
    with mock.patch.object(_connect, "_resolve", lambda *_: torch.device("cuda", 0)):
        return _on_hardware(rank, setup, problem, Hardware(broken="nvrtc"), {"backend": "cuda"})


@over(gloo(4))
def test_the_rank_that_cannot_run_the_kernels_is_named(on):
    assert all("cannot serve: on rank 1, no NVRTC" in text for text in on(_one_without_a_compiler, make(on)))


def _on_a_gpu(rank, setup, problem):
    with mock.patch.dict(os.environ, NCCL_HOSTID="one", **{symmetric_memory.SHARED_GPU: "0"}):
        if torch.cuda.device_count() == 1:
            with pytest.raises(ValueError, match=r"ranks 0, 1, 2, 3 are on one GPU .*torch\.cuda\.set_device"):
                setup.group(problem)
        with mock.patch.object(_topology, "_gpu_uuid", lambda _: f"GPU-{rank}"):
            equal_indices = _run(rank, setup, problem)

    pair = dist.new_group([0, 1], backend="gloo")
    if rank < 2:  # Now these have made one group more than the others.
        setup.group(problem, process_group=pair).close()
    unequal_pasts = _run(rank, setup, problem)

    with mock.patch.object(cuda, "prepare", side_effect=RuntimeError("no compiler") if rank == 1 else None):
        no_compiler = _run(rank, setup, problem)
    return equal_indices, unequal_pasts, no_compiler


@over(processes(4))
def test_torchs_own_rendezvous_takes_equal_indices_and_unequal_pasts(on):
    problem = make(on)
    equal_indices, unequal_pasts, no_compiler = zip(*on(_on_a_gpu, problem), strict=True)
    _expect(on, problem, equal_indices, "cuda", 4, None)
    _expect(on, problem, unequal_pasts, "cuda", 4, None)
    _expect(on, problem, no_compiler, "collective", 4, "compiling failed on rank 1: RuntimeError: no compiler")


@pytest.mark.gpu
def test_the_driver_says_how_far_peer_memory_reaches():
    device = torch.device("cuda", torch.cuda.current_device())
    file_descriptors, fabric = 1, 8
    assert _topology._handle_types(device) in (file_descriptors, fabric)
    if torch.cuda.get_device_capability(device) < (10, 0) and "GH200" not in torch.cuda.get_device_name(device):
        assert _topology._rack(device) is None


def _under(rank, setup, problem, backend):
    from torch.distributed import _symmetric_memory

    if backend == "NVSHMEM" and not _symmetric_memory.is_nvshmem_available():
        return None
    _symmetric_memory.set_backend(backend)
    return _run(rank, setup, problem)


@over(processes(2))
@pytest.mark.parametrize("backend", ["NCCL", "NVSHMEM"])
def test_under_another_back_end_of_symmetric_memory(on, forks, backend):
    problem = make(on)
    with Pool(2, "cuda", "nccl", forks) as pool:  # A process cannot change its back end.
        outcomes = pool.run(_under, (on.setup, problem, backend), 120)
    if outcomes[0] is None:
        pytest.skip("this torch has no NVSHMEM")
    if backend == "NCCL" and torch.cuda.device_count() > 1:
        _expect(on, problem, outcomes, "cuda", 2, None)
    else:
        _expect(on, problem, outcomes, "collective", 2, f"set to its {backend} back end")
