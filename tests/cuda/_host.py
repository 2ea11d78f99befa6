"""Runs the portable kernels' source on the CPU, in bfloat16."""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from torch_ep.backends.cuda.grouped import KernelGrouped
from torch_ep.backends.cuda.runtime.compile import CSRC

FLAGS = ["-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"]


@functools.cache
def _build(source):
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(CSRC, Path(folder, "csrc"))
        for header in copy.glob("ptx/*"):
            header.write_text("")
        names = re.findall(r"\b(ep_\w+)\(const", (copy / source.file).read_text())
        text = "\n".join([f'#include "{source.file}"', *(f"EXPORT({name})" for name in names)])
        inputs = ["-I", copy, "-include", Path(__file__).with_name("host_device.h"), "-xc++", "-"]
        macros, library = [f"-D{name}={value}" for name, value in source.macros], f"{folder}/kernels.so"
        subprocess.run(["g++", *FLAGS, *macros, *inputs, "-o", library], input=text, text=True, check=True, timeout=120)
        return ctypes.PyDLL(library)  # It keeps the GIL, since ranks as threads share its state.


def _launch(_, source, name, blocks, threads, shared, params):
    getattr(_build(source), f"run_{name}")(blocks, threads, shared, ctypes.byref(params))


def run_on_host(monkeypatch):
    monkeypatch.setattr(KernelGrouped, "_sms", lambda _: (2, 100 * 1024))
    monkeypatch.setattr(KernelGrouped, "_launch", _launch)
