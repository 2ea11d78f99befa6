"""Every kernel compiles for its targets, with no GPU, and the GEMM kernels keep their registers and their pipeline."""

import io
import itertools
import re

import pytest
import torch

from torch_ep.backends.cuda import grouped
from torch_ep.backends.cuda.config import SMALL_KERNELS, Variant
from torch_ep.backends.cuda.runtime.compile import CSRC, Source, architecture, compile_cubin
from torch_ep.meta._activations import KINDS

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

BF16, FP16 = torch.bfloat16, torch.float16
DEEPSEEK, FINE, GPT_OSS, TINY = (7168, 2048), (1536, 256), (2880, 2880), (32, 16)

# One of each GEMM kernel, as the benchmark runs it, and both directions among peers.
GEMMS = [
    Variant(*DEEPSEEK),
    Variant(*DEEPSEEK, backward=True),
    Variant(*DEEPSEEK, matrix_bits=8),
    Variant(*DEEPSEEK, matrix_bits=4),
    Variant(*DEEPSEEK, matrix_bits=4, fp8_activations=True),
    Variant(*FINE, gathers=True, on_chip=True),
    *(Variant(*DEEPSEEK, backward=backward, linked=True) for backward in (False, True)),
]
# Every layout, in both directions. Sizes, dtype, activation and gathering take turns among them.
LAYOUTS = [
    dict(zip(("interleaved", "gate_up_transposed", "down_transposed"), layout, strict=True))
    for layout in itertools.product([False, True], repeat=3)
]
TURNS = [
    Variant(*FINE, gathers=True),
    Variant(*FINE, dtype=FP16, gathers=True, activation="geglu"),
    Variant(*TINY),
    Variant(*GPT_OSS, dtype=FP16, activation="relu2"),
    Variant(*DEEPSEEK, dtype=FP16, activation="geglu"),
    Variant(*FINE),
    Variant(*FINE, gathers=True),
    Variant(*GPT_OSS),
]
OTHER_VARIANTS = [
    *(
        variant._replace(backward=backward, **layout)
        for variant, layout in zip(TURNS, LAYOUTS, strict=True)
        for backward in (False, True)
    ),
    Variant(*GPT_OSS, dtype=FP16, matrix_bits=8, interleaved=True, activation="geglu"),
    Variant(*DEEPSEEK, matrix_bits=8, activation="relu2"),
    Variant(*GPT_OSS, matrix_bits=4, interleaved=True),
    Variant(*DEEPSEEK, dtype=FP16, matrix_bits=4, activation="relu2"),
    Variant(*GPT_OSS, matrix_bits=4, fp8_activations=True, interleaved=True),
    Variant(416, 160, dtype=FP16, matrix_bits=4, fp8_activations=True, activation="relu2", linked=True, borrows=True),
    Variant(*FINE, gathers=True, on_chip=True, dtype=FP16, activation="geglu", gate_up_transposed=True),
    Variant(*FINE, gathers=True, on_chip=True, activation="relu2", down_transposed=True),
    Variant(320, 136, gathers=True, on_chip=True),
    Variant(64, 8, gathers=True, on_chip=True, dtype=FP16),
    *(Variant(2048, 768, backward=backward, linked=True, borrows=True) for backward in (False, True)),
    *(Variant(*DEEPSEEK, matrix_bits=bits, linked=True) for bits in (8, 4)),
    Variant(*DEEPSEEK, matrix_bits=4, fp8_activations=True, linked=True),
    Variant(*DEEPSEEK, backward=True, matrix_bits=8),
    Variant(*GPT_OSS, backward=True, matrix_bits=4, interleaved=True),
    Variant(*GPT_OSS, backward=True, dtype=FP16, matrix_bits=4, activation="relu2"),
    *(
        Variant(*DEEPSEEK, backward=backward, matrix_bits=bits, linked=True, borrows=borrows, adapted=adapted)
        for backward in (False, True)
        for bits, borrows, adapted in [(16, True, False), (16, False, True), (8, True, True), (4, False, True)]
    ),
]


def portable_sources(dtype):
    """The layer's kernels on other GPUs than Hopper."""
    formats = [(16, 16, False), (16, 16, True), (16, 8, True), (16, 4, False), (16, 4, True)]
    formats += [(8, 8, False), (8, 4, False)] if dtype == BF16 else []
    for small, (rows, matrices, transposed) in itertools.product([False, True], formats):
        yield grouped.gemm_source(dtype, small=small, row_bits=rows, matrix_bits=matrices, transposed=transposed)
    yield grouped.products_source(dtype)
    for kind in KINDS.values():
        yield grouped.activate_source(dtype, 768, kind.functor, interleaved=False)


SPECIALISED = {source.file for source in (*map(Variant.source, GEMMS), *portable_sources(BF16))}
SMALL_FILES = sorted({path.name for path in CSRC.glob("*.cu")} - SPECIALISED)
TARGETS = [architecture(divmod(number, 10)) for number in nvrtc.nvrtcGetSupportedArchs()[1] if number >= 90]


def on_every_target(*usual):
    """All targets, and the first in both dtypes. Only the `usual` pairs run by default."""
    pairs = [(TARGETS[0], FP16), *((target, BF16) for target in TARGETS)]
    cases = [pytest.param(*pair, marks=() if pair in usual else pytest.mark.exhaustive) for pair in pairs]
    return pytest.mark.parametrize(("arch", "dtype"), cases, ids=str)


def report_of(source, arch):
    report = io.StringIO()
    assert compile_cubin(source, arch, report=report).startswith(b"\x7fELF")
    return report.getvalue()


@on_every_target(("sm_90a", BF16))
def test_small_kernels(arch, dtype):
    reports = {file: report_of(Source.of(file, dtype), arch) for file in SMALL_FILES}
    for name, file in SMALL_KERNELS.items():
        assert f"entry function 'ep_{name}'" in reports[file]
    for report in reports.values():
        assert "entry function" in report
        assert "warning" not in report, report


@on_every_target()
def test_portable_kernels(arch, dtype):
    for source in portable_sources(dtype):
        report = report_of(source, arch)
        assert "entry function" in report
        assert "warning" not in report, report


def name_of(variant):
    source = variant.source()
    return "-".join([source.file, *(str(value) for _, value in source.macros)])


def assert_neither_spills_nor_serialises(variant):
    report = report_of(variant.source(), "sm_90a")
    assert re.findall(r"(\d+) bytes (?:stack frame|spill stores|spill loads)", report) == ["0", "0", "0"], report
    # C75xx: ptxas ignored setmaxnreg, serialised the wgmmas, or put waits between them.
    assert not re.search(r"C75\d\d|warning", report), report


@pytest.mark.parametrize("variant", GEMMS, ids=name_of)
def test_gemm_kernels(variant):
    assert_neither_spills_nor_serialises(variant)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", OTHER_VARIANTS, ids=name_of)
def test_other_variants(variant):
    assert_neither_spills_nor_serialises(variant)


@pytest.mark.exhaustive
@pytest.mark.parametrize("option", ["adapted", "borrows"])
def test_fp8_activations_keep_their_pipeline_with(option):
    """These two spill a few words."""
    variant = Variant(*DEEPSEEK, matrix_bits=4, fp8_activations=True, linked=True, **{option: True})
    report = report_of(variant.source(), "sm_90a")
    assert int(re.search(r"(\d+) bytes spill stores", report)[1]) <= 16, report
    assert not re.search(r"C75\d\d|warning", report), report
