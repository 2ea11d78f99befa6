"""Every kernel compiles for its targets, with no GPU, and the GEMM kernels keep their registers and their pipeline."""

import ctypes
import io
import itertools
import re

import pytest
import torch

from torch_ep.backends.cuda import _source
from torch_ep.backends.cuda._compile import Source, compile_cubin
from torch_ep.backends.cuda._launch import SMALL_KERNELS
from torch_ep.backends.cuda._operands import gemm_source

BF16, FP16 = torch.bfloat16, torch.float16
DEEPSEEK, FINE, GPT_OSS, TINY = (7168, 2048), (1536, 256), (2880, 2880), (32, 16)

# Every layout (interleaved, gate_up transposed, down transposed), in both directions. Sizes, dtype and gathering change
# neither main loops nor epilogues, so they take turns.
LAYOUTS = itertools.product([False, True], repeat=3)
SIZES = [
    (BF16, DEEPSEEK, False),
    (FP16, FINE, True),
    (BF16, TINY, False),
    (FP16, GPT_OSS, False),
    (FP16, DEEPSEEK, False),
    (BF16, FINE, False),
    (BF16, FINE, True),
    (BF16, GPT_OSS, False),
]
GEMMS = [
    *(
        gemm_source(file, dtype, *shape, *layout, gathers=gathers)
        for layout, (dtype, shape, gathers) in zip(LAYOUTS, SIZES, strict=True)
        for file in ("forward.cu", "backward.cu")
    ),
    *(gemm_source(file, BF16, *FINE, gathers=True) for file in ("forward.cu", "backward.cu")),  # the benchmark's
    gemm_source("forward_fp8.cu", BF16, *DEEPSEEK, weight_bits=8),
    gemm_source("forward_fp8.cu", FP16, *GPT_OSS, interleaved=True, weight_bits=8),
    gemm_source("forward_fp4.cu", FP16, *DEEPSEEK, weight_bits=4),
    gemm_source("forward_fp4.cu", BF16, *GPT_OSS, interleaved=True, weight_bits=4),
    gemm_source("backward.cu", BF16, *DEEPSEEK, weight_bits=8),
    gemm_source("backward.cu", BF16, *GPT_OSS, interleaved=True, weight_bits=4),
    gemm_source("backward.cu", FP16, *GPT_OSS, interleaved=True, weight_bits=4),
]


def report_of(source, arch):
    report = io.StringIO()
    assert compile_cubin(source, arch, report=report).startswith(b"\x7fELF")
    return report.getvalue()


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100", "sm_120"])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_small_kernels(dtype, arch):
    reports = {file: report_of(Source.of(file, dtype), arch) for file in set(SMALL_KERNELS.values())}
    for name, file in SMALL_KERNELS.items():
        assert f"entry function 'ep_{name}'" in reports[file]
        assert "warning" not in reports[file]


@pytest.mark.parametrize("source", GEMMS, ids=lambda s: "-".join([s.file, *(str(value) for _, value in s.macros)]))
def test_gemm_kernels_neither_spill_nor_serialise(source):
    report = report_of(source, "sm_90a")
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report) == ["0", "0", "0"], report
    # C75xx: ptxas ignored setmaxnreg, serialised the wgmmas, or put waits between them.
    assert not re.search(r"C75\d\d|warning", report), report


def test_python_lays_the_structs_out_as_the_compiler_does(monkeypatch):
    structs = {name: value for name, value in vars(_source.C).items() if isinstance(value, type)}
    checks = [f"static_assert(sizeof(ep::{name}) == {ctypes.sizeof(struct)});" for name, struct in structs.items()]
    for name, struct in structs.items():
        for field, _ in struct._fields_:
            size = getattr(struct, field).size
            checks.append(f"static_assert(sizeof(ep::{name}::{field}) == {size});")
    assert {"Context", "Stream", "BackwardParams"} <= set(structs)
    text = "\n".join([_source.flatten("layout/params.cuh"), *checks, 'extern "C" __global__ void nothing() {}'])
    monkeypatch.setattr("torch_ep.backends.cuda._compile.flatten", lambda file: text)
    assert "nothing" in report_of(Source("layouts.cu"), "sm_90a")
