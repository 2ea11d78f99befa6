"""The emulator finds faults that were planted: in the small kernels of `planted.cu`, and in the product's own."""

import ctypes
import functools
import math
import shutil
from pathlib import Path

import pytest
import torch

from tests.contract._kit import make, verify
from tests.emulator import BLACKWELL, KernelError, _build, emulated, runner
from torch_ep.backends.cuda.plans.builder import Builder
from torch_ep.backends.cuda.runtime import Source, kernel, tensor_maps
from torch_ep.backends.cuda.runtime.tensor_maps import MAP_BYTES, MapShape

PLANTED = str(Path(__file__).with_name("planted.cu"))
VALUES = torch.arange(64.0)
LINES = MapShape(
    width=128, lines=2, matrices=1, line_stride=128, matrix_stride=256, box_width=128, box_lines=2, swizzled=False
)


def launch(name, *arguments, blocks=1, threads=64, shared=256, dtype=torch.bfloat16):
    def convert(each):
        if isinstance(each, torch.Tensor):
            return ctypes.c_void_p(each.data_ptr())
        return ctypes.c_int(each) if isinstance(each, int) else each

    kernel(Source.of(PLANTED, dtype), f"ep_{name}", None)(0, blocks, threads, shared, *map(convert, arguments))


def copy(name, fault, source=VALUES, **geometry):
    out = torch.zeros(64)
    launch(name, source, out, fault, **geometry)
    return out


def tensor_map(address, shape=LINES):
    memory = bytearray(2 * MAP_BYTES)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % 64
    encoded = (ctypes.c_char * MAP_BYTES).from_buffer(memory, offset)
    tensor_maps.encode(ctypes.addressof(encoded), shape)(address)
    return encoded


@pytest.mark.parametrize(
    ("name", "shift", "message"),
    [
        ("plain", 1, "a load of 4 bytes is outside every live allocation: it is at byte 256 of one of 256 bytes"),
        ("plain", -1, "a load of 4 bytes .*outside every live allocation"),
        ("vectors", 4, "a store of 16 bytes is outside every live allocation"),
        ("vectors", 2, "not a multiple of 16"),
        ("dynamic", 1, "4 bytes at byte 256 of shared memory are outside the launch's 256"),
        ("static", 1, "outside every static array"),
        ("bulk_loads", 4, "a bulk load of 256 bytes is outside every live allocation"),
    ],
)
def test_a_bad_access_is_named_with_its_line(name, shift, message):
    with emulated():
        assert torch.equal(copy(name, 0), VALUES)
        with pytest.raises(KernelError, match=rf"ep_{name}: .*{message}.*\nin block 0, thread \d+:.*planted\.cu:\d+"):
            copy(name, shift)


def test_a_misaligned_bulk_copy():
    with emulated(), pytest.raises(KernelError, match="not a multiple of 16"):
        copy("bulk_loads", 1, torch.zeros(128))


def test_a_tensor_that_was_freed():
    with emulated():
        out, source = torch.zeros(64), VALUES.clone()
        address = ctypes.c_void_p(source.data_ptr())
        del source
        with pytest.raises(KernelError, match="outside every live allocation"):
            launch("plain", address, out, 0)


def test_a_buffer_of_a_plan_that_is_too_small(monkeypatch):
    """All of them lie in one tensor."""
    whole = Builder.buffer
    monkeypatch.setattr(
        Builder, "buffer", lambda self, name, size: whole(self, name, 64 if name == "origins" else size)
    )
    with emulated(), pytest.raises(KernelError, match=r"ep_plan: a store .* of one of 64 bytes"):
        verify(runner(1), make(runner(1)))


@pytest.mark.parametrize(
    "change", [{"line_stride": 136}, {"matrices": 0}, {"box_lines": 257}, {"box_width": 256, "swizzled": True}], ids=str
)
def test_a_tensor_map_that_the_driver_would_refuse(change):
    with emulated(), pytest.raises(KernelError, match="cannot have MapShape"):
        tensor_map(VALUES.data_ptr(), LINES._replace(**change))


def test_a_tensor_map_at_a_bad_address():
    with emulated():
        with pytest.raises(KernelError, match="cannot point at"):
            tensor_map(VALUES.data_ptr() + 8)
        with pytest.raises(KernelError, match="a tensor load of 16 bytes is outside every live allocation"):
            copy("unawaited_tensor", 0, tensor_map(VALUES.data_ptr() + 16))


def test_more_shared_memory_than_the_gpu_has():
    with emulated(capability=BLACKWELL):
        assert torch.equal(copy("dynamic", 0, shared=99 * 1024), VALUES)
        with pytest.raises(KernelError, match="cannot launch"):
            copy("dynamic", 0, shared=99 * 1024 + 1)
        with pytest.raises(KernelError, match="the block has 101632 bytes of shared memory"):
            copy("static", 0, shared=99 * 1024)


@pytest.mark.parametrize("name", ["unwritten", "unsynced", "unawaited_copy", "unawaited_tensor"])
def test_shared_memory_that_is_read_too_early_holds_nan(name):
    with emulated():
        source = tensor_map(VALUES.data_ptr()) if name == "unawaited_tensor" else VALUES
        assert torch.equal(copy(name, 0, source), VALUES)
        assert copy(name, 1, source).isnan().any()


def test_new_global_memory_holds_nan():
    with emulated():
        assert copy("plain", 0, torch.empty(4096)).isnan().all()


def test_a_bulk_store_reads_its_source_late():
    with emulated():
        assert torch.equal(copy("reused_source", 0), VALUES)
        assert copy("reused_source", 1)[0] == -1


def test_a_wgmma_completes_late():
    right, wrong = torch.zeros(2, 128)
    with emulated():
        launch("unawaited_wgmma", right, 0, threads=128, shared=8192)
        launch("unawaited_wgmma", wrong, 1, threads=128, shared=8192)
    assert (right == 64).all()
    assert (wrong == 0).any()


@pytest.mark.parametrize(
    ("way", "what"),
    list(enumerate(["an mbarrier", "a barrier of the block", "a value in memory", "a value in memory"])),
)
def test_a_deadlock_is_named(way, what):
    report = rf"deadlock\nblock 0, warp 0, lane 0 waits for {what}:.*planted\.cu:\d+"
    with emulated(), pytest.raises(KernelError, match=report):
        launch("waits", torch.zeros(2, dtype=torch.int32), way)


def test_a_wait_that_keeps_busy_runs_out_of_time():
    with emulated(seconds=0), pytest.raises(KernelError, match="no end after 0 s\nblock 0, warp 0, lane 0 waits"):
        launch("waits", torch.zeros(2, dtype=torch.int32), 4)


def test_blocks_that_are_not_resident_do_not_run():
    with emulated(sms=8, resident=4):
        launch("needs_residency", torch.zeros(1, dtype=torch.int32), blocks=4, threads=1)
        with pytest.raises(KernelError, match="deadlock"):
            launch("needs_residency", torch.zeros(1, dtype=torch.int32), blocks=5, threads=1)


def test_the_seed_decides_the_order_of_blocks_and_warps():
    def order(seed):
        warps = torch.zeros(32, dtype=torch.int32)
        with emulated(seed=seed):
            launch("order", torch.zeros(1, dtype=torch.int32), warps, blocks=8, threads=128)
        assert sorted(warps.tolist()) == list(range(32))
        return tuple(warps.tolist())

    orders = [order(seed) for seed in range(8)]
    assert len(set(orders)) == 8
    assert len({each[0] // 4 for each in orders}) > 1 and len({each[0] % 4 for each in orders}) > 1
    assert order(0) == orders[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_conversions_round_as_torch_does(dtype):
    """Every exponent, with each tie and its two neighbours."""
    bits = (torch.arange(-(2**19), 2**19, dtype=torch.int32)[:, None] << 12) + torch.tensor([-1, 0, 1]).int()
    values = bits.flatten().view(torch.float32).nan_to_num(math.inf, math.inf, -math.inf)
    elements, fp8 = torch.empty(2, len(values), dtype=torch.int16)
    with emulated():
        launch("round", values, elements, fp8, len(values), dtype=dtype)
    assert torch.equal(elements, values.to(dtype).view(torch.int16))
    assert torch.equal(fp8, values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).short())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("gemm/loader.cuh", "mbarrier_wait(context_, stage_.empty(), stage_.parity ^ 1);", ""),
        ("gemm/multiply.cuh", "wgmma_wait<1>();", "wgmma_wait<2>();"),
        ("gemm/epilogue.cuh", "kBoth ? Warpgroup::sync_both() : warpgroup_.sync();", ""),
        ("gemm/epilogue.cuh", "row(first, i) < rows && ", ""),
        ("scheduler/roles.cuh", "await(context, program.goal(place, window, lane_anew()));", ""),
        ("scheduler/roles.cuh", "mover.complete();", ""),
        ("ptx/wgmma.cuh", "kDescriptorHigh = 1u << 30", "kDescriptorHigh = 2u << 30"),
    ],
    ids=["full stage", "late wgmma", "no sync", "extra rows", "early task", "unfinished pull", "swizzle"],
)
def test_a_fault_in_the_real_kernels(monkeypatch, tmp_path, file, right, wrong):
    on = runner(2)
    problem = make(on, [150, 40], experts=4, top_k=2, hidden=448)
    with emulated(sms=6):
        verify(on, problem)
    path = shutil.copytree(_build.CSRC, tmp_path / "csrc") / file
    assert right in path.read_text(), "the line has changed, and the fault must follow it"
    path.write_text(path.read_text().replace(right, wrong))
    monkeypatch.setattr(_build, "CSRC", tmp_path / "csrc")
    monkeypatch.setattr(_build, "_kernels", functools.cache(_build._kernels.__wrapped__))
    with emulated(sms=6), pytest.raises((KernelError, AssertionError)):
        verify(on, problem)
