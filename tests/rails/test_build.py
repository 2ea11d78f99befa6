"""What can be checked of the rail kernels and the loopback plugin with no GPU.

The GIN tests use the first NCCL wheel on the path, so `PYTHONPATH` chooses the release.
"""

import ctypes
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import pytest

from tests.rails import _loopback
from torch_ep.backends.cuda.runtime.compile import Source, compile_cubin
from torch_ep.backends.rails import _gin

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++")


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100"])
@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("route.cu", ["ep_route", "ep_pack", "ep_heed"]),
        ("exchange.cu", ["ep_exchange"]),
        ("paced.cu", ["ep_paced_exchange", "ep_deliver"]),
    ],
)
def test_the_rail_kernels_compile_as_they_are_loaded(file, names, arch):
    cubin = compile_cubin(Source.of(file), arch)
    assert all(f".text.{name}\0".encode() in cubin for name in names)


def test_the_gin_kernel_builds_and_links(tmp_path):
    nccl = _loopback.installed_nccl()
    if _gin.find_nvcc() is None:
        pytest.skip("needs nvcc")
    (library := tmp_path / "gin.so").write_bytes(_gin.build(nccl / "lib" / "libnccl.so.2", "sm_90"))
    # In a process of its own, since this one may have loaded another NCCL.
    script = "import ctypes, sys; print([ctypes.CDLL(path) for path in sys.argv[1:]][1].ep_gin_header_version())"
    version = subprocess.check_output([sys.executable, "-c", script, nccl / "lib" / "libnccl.so.2", library], text=True)
    assert version.strip() == re.search(r"#define NCCL_VERSION_CODE (\d+)", (nccl / "include/nccl.h").read_text())[1]


def _entry_points(library):
    """The plugin's GIN functions, by their names in plugin_abi.h."""
    body = (_loopback.HERE / "plugin_abi.h").read_text().split("struct GinPlugin {")[1]
    names = [re.search(r"\*\s?(\w+)", member)[1] for member in body.split(";")[:-2]]
    table = (c_void_p * len(names)).in_dll(library, "ncclGinPlugin_v11")
    return {name: ctypes.CFUNCTYPE(c_int)(address) for name, address in zip(names, table, strict=True) if address}


def test_the_plugin_reorders_writes_and_a_signal_follows_its_own():
    library = ctypes.CDLL(str(_loopback.build()))
    gin, words = _entry_points(library), 64
    addresses, listeners, comms = ([make() for _ in range(2)] for make in (ctypes.c_char * 128, c_void_p, c_void_p))
    for address, listener in zip(addresses, listeners, strict=True):
        gin["listen"](None, 0, address, byref(listener))
    handles = (c_void_p * 2)(*map(ctypes.addressof, addresses))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: gin["connect"](None, handles, 2, rank, listeners[rank], byref(comms[rank])), (0, 1)))

    # The last word is the signal.
    memories, regions = [(c_uint64 * (words + 1))() for _ in comms], [c_void_p() for _ in comms]
    for comm, memory, region in zip(comms, memories, regions, strict=True):
        gin["register_region"](comm, memory, c_size_t(8 * words + 8), 1, c_uint64(), byref(region), byref(c_void_p()))
    memories[0][:words] = range(1, words + 1)
    library.loopback_set_delay(0, 200_000)
    for word in range(words):
        place, signal = (c_uint64(8 * word), regions[0]), (c_uint64(8 * words), regions[0], c_uint64(), 1)
        gin["put_and_signal"](comms[0], *place, c_size_t(8), *place, 1, *signal, byref(c_void_p()))

    landed, deadline = [], time.monotonic() + 20
    while len(landed) < words and time.monotonic() < deadline:
        for comm in comms:
            gin["progress"](comm)
        landed += [value for value in memories[1][:words] if value and value not in landed]
        assert memories[1][words] == len(landed)
    for comm, listener in zip(comms, listeners, strict=True):
        gin["close"](comm)
        gin["close_listener"](listener)
    assert memories[1][:words] == memories[0][:words]
    assert landed != sorted(landed)
