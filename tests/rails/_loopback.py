"""Builds the loopback GIN plugin, and makes groups that cross domains on it or on collectives."""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import pytest

import torch_ep
from torch_ep.backends.rails import _gin

HERE = Path(__file__).parent
COUNTS = ("bytes", "values", "signals", "overtakes")
DELAY = 0, 3000  # microseconds: enough to reorder the puts of one exchange


def installed_nccl():
    """The folder of NCCL's wheel, which a CUDA build of torch brings."""
    found = [folder for entry in sys.path if (folder := Path(entry, "nvidia", "nccl")).is_dir()]
    return found[0] if found else pytest.skip("needs NCCL's wheel")


@functools.cache
def build():
    """Processes share one build."""
    include = installed_nccl() / "include"
    if "#define NCCL_MINOR 28" not in (include / "nccl.h").read_text():
        pytest.skip("the loopback plugin speaks to NCCL 2.28")
    sources = HERE / "loopback_gin.cpp", HERE / "plugin_abi.h"
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    plugin = Path(tempfile.gettempdir(), f"torch_ep_loopback_{os.getuid()}_{digest}.so")
    if not plugin.exists():
        fresh = plugin.with_suffix(f".{os.getpid()}")
        options = "-std=c++20", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-z,nodelete"
        subprocess.run(["g++", *options, f"-I{include}", sources[0], "-o", fresh, "-ldl"], check=True)
        fresh.replace(plugin)
    return plugin


@functools.cache
def plugin():
    """Makes it this process's. NCCL must not have started yet."""
    os.environ |= {"NCCL_NET_PLUGIN": str(build()), "NCCL_NET_PLUGIN_REF_COUNT": "1"}
    os.environ.setdefault("NCCL_GIN_NCONTEXTS", "1")  # Each stands for a network card.
    library = ctypes.CDLL(str(build()))
    library.loopback_count.restype = ctypes.c_uint64
    return library


def counts():
    return {name: plugin().loopback_count(index) for index, name in enumerate(COUNTS)}


def group(flags, **settings):
    """With `flags=None` it crosses on collectives, without the seconds that it takes to find that GIN cannot."""
    if flags is None:
        with mock.patch.object(_gin, "connect", side_effect=_gin.Unavailable("a test")), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch_ep crosses domains with collectives")
            return torch_ep.ExpertGroup(**settings)
    plugin().loopback_set_direct(flags == "putValue")
    plugin().loopback_set_delay(*DELAY)
    join = _gin.Gin.join

    def join_knowingly(gin, *arguments):
        join(gin, *arguments)
        # In direct mode the plugin hands NCCL a proxy's queues, so only the test knows that `putValue` is safe.
        gin.put_value |= flags == "putValue"

    with mock.patch.object(_gin.Gin, "join", join_knowingly), warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_ep crosses domains with collectives")
        return torch_ep.ExpertGroup(**settings)
