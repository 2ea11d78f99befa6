"""The compiler's choice of target, its errors, and its cache."""

import sys

import pytest
import torch

from torch_ep.backends import cuda
from torch_ep.backends.cuda.runtime import compile as compiler
from torch_ep.backends.cuda.runtime.compile import Source, architecture, cached, compile_cubin

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")

KERNEL = 'extern "C" __global__ void write(EP_TYPE* out) { *out = EP_VALUE; }'


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiler, "_unsaved", {})


def test_a_gpu_that_nvrtc_does_not_know_gets_a_target_that_runs_there_or_an_error(monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtcGetSupportedArchs", lambda: (0, [80, 89, 90, 100, 101, 120]))  # NVRTC 12.8's
    targets = [architecture(capability) for capability in [(9, 0), (10, 0), (10, 1), (10, 3), (12, 1)]]
    assert targets == ["sm_90a", "sm_100", "sm_101", "sm_100", "sm_120"]
    with pytest.raises(RuntimeError, match=r"compute capability 11\.0: install a build of torch"):
        architecture((11, 0))


def test_without_nvrtc_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr("torch.version.cuda", "12.8")
    with pytest.raises(RuntimeError, match=r'pip install "cuda-bindings==12\.\*"'):
        compiler._nvrtc.__wrapped__()


def test_each_text_macro_target_and_release_has_its_own_entry(monkeypatch, tmp_path):
    def entries(text=KERNEL, value=1, arch="sm_90a"):
        monkeypatch.setattr(compiler, "flatten", lambda file: text)
        compile_cubin(Source.of("write.cu", type="unsigned int", value=value), arch)
        return len(list((tmp_path / "torch_ep").iterdir()))

    assert [entries(), entries(), entries(text=KERNEL + ";"), entries(value=2), entries(arch="sm_80")] == [
        1,
        1,
        2,
        3,
        4,
    ]
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (12, 0))
    assert entries() == 5


def test_a_failed_compile_shows_the_compilers_message(monkeypatch):
    monkeypatch.setattr(compiler, "flatten", lambda file: KERNEL)
    with pytest.raises(RuntimeError, match=r'(?s)did not compile write\.cu.*"nothing" is undefined'):
        compile_cubin(Source.of("write.cu", type="int", value="nothing"), "sm_90a")


def test_a_cache_that_cannot_be_written_costs_one_build_and_one_warning(tmp_path, caplog):
    (tmp_path / "torch_ep").write_text("a file where the folder should be, which stops even root")
    builds = iter([b"first", b"second"])
    assert [cached(key, builds.__next__) for key in "abab"] == [b"first", b"second"] * 2
    assert ["XDG_CACHE_HOME" in message for message in caplog.messages] == [True]


def test_a_compiler_that_fails_on_the_gemms_alone_is_found_while_a_group_can_still_fall_back(monkeypatch):
    flatten = compiler.flatten
    monkeypatch.setattr(compiler, "flatten", lambda file: flatten(file).replace("wgmma.fence", "unknown.fence"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(cuda, "is_loaded", lambda *kernel: False)
    with pytest.raises(RuntimeError, match=r"did not compile forward\.cu"):
        cuda.prepare(None, torch.device("cuda", 0))
