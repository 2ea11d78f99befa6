"""NCCL's GPU-initiated networking (GIN): builds `csrc/rails/gin.cu`, and connects one communicator per rail."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torch_ep._compat import symmetric_memory
from torch_ep.backends._contract import Members
from torch_ep.backends._unavailable import Unavailable
from torch_ep.backends.cuda.runtime.compile import cached, flatten

__all__ = ["Gin", "Place", "Unavailable", "connect"]

_FIRST_VERSION = 22807  # with GIN
_LARGEST_PUT = 2**30  # bytes
_ID_BYTES = 128
_LINGER = 0.05  # seconds
_POLL = 0.05  # seconds
_BUILD_TIMEOUT = 600.0  # seconds
_LEAST_TIMEOUT = 60.0  # seconds for a step of the set-up, which takes NCCL several however prompt the ranks are


class Place(NamedTuple):
    """Where a rank is, and what it will send."""

    workspace: torch.Tensor  # all that puts read and write
    domain: int  # this rank's number on its rail
    domains: int
    rail: int  # this rank's number in its domain
    largest_put: int  # bytes
    timeout: float  # the group's, in seconds


def find_nvcc() -> str | None:
    from cuda.pathfinder import find_nvidia_binary_utility

    return find_nvidia_binary_utility("nvcc") or shutil.which("nvcc")


def build(nccl: Path, arch: str) -> bytes:
    """The shared library, for the `libnccl.so.2` at `nccl`. Needs no GPU, and is cached on disk."""
    if (nvcc := find_nvcc()) is None:
        raise Unavailable("its kernel is built by nvcc, which was not found")
    source = flatten("rails/gin.cu")
    options = [f"-arch={arch}", f"-I{nccl.parents[1] / 'include'}", f"-L{nccl.parent}", f"-l:{nccl.name}"]
    options += ["-std=c++17", "--expt-relaxed-constexpr", "-shared", "-Xcompiler=-fPIC", "--diag-suppress=177"]
    options.append(f"-L{Path(nvcc).parents[1] / 'lib'}")  # where nvcc's wheel has the runtime, though it looks in lib64

    def run_nvcc() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "gin.cu").write_text(source, encoding="utf-8")
            command = [nvcc, "gin.cu", *options, "-o", "gin.so"]
            run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=_BUILD_TIMEOUT)
            if run.returncode:
                raise Unavailable(f"nvcc could not build its kernel against {nccl}:\n{run.stderr[-2000:]}")
            return Path(folder, "gin.so").read_bytes()

    return cached((source, nvcc, options, nccl.stat().st_size, nccl.stat().st_mtime), run_nvcc)


def open_library(image: bytes) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(image)
        file.flush()
        library = ctypes.CDLL(file.name)
    for name in ("prepare", "connect", "register", "launch"):
        getattr(library, f"ep_gin_{name}").restype = ctypes.c_char_p
    library.ep_gin_put_value_works.restype = ctypes.c_bool
    return library


@functools.cache
def _library(arch: str) -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    nccl, version = load_nvidia_dynamic_lib("nccl").abs_path, ctypes.c_int()  # the one that torch has loaded
    ctypes.CDLL(nccl).ncclGetVersion(ctypes.byref(version))
    if version.value < _FIRST_VERSION:
        raise Unavailable(f"it came with NCCL {_FIRST_VERSION}, and {nccl} is {version.value}")
    library = open_library(build(Path(str(nccl)), arch))
    if (headers := library.ep_gin_header_version()) != version.value:
        raise Unavailable(f"NCCL's headers are of version {headers}, and {nccl} is {version.value}")
    return library


def _check(error: bytes | None) -> None:
    if error is not None:
        raise Unavailable(f"NCCL says: {error.decode(errors='replace').strip()}")


class Gin:
    """This rank's end of its rail."""

    library: ctypes.CDLL
    connection: Any = None
    step: Future | None = None  # the last call into NCCL's set-up
    put_value = False  # whether flags go by `putValue`, or by a `put` of 4 bytes

    def prepare(self, place: Place) -> bytes:
        """Returns the name of the rail's communicator, if this rank is its first."""
        if place.largest_put > _LARGEST_PUT:
            raise Unavailable(
                f"one put moves at most {_LARGEST_PUT} bytes, and max_tokens rows are {place.largest_put}"
            )
        self.library = _library("sm_{}{}".format(*torch.cuda.get_device_capability(place.workspace.device)))
        self.connection = (ctypes.c_int64 * (self.library.ep_gin_connection_bytes() // 8))()
        name = ctypes.create_string_buffer(_ID_BYTES)
        _check(self.library.ep_gin_prepare(None if place.domain else name))
        return name.raw

    def join(self, place: Place, name: bytes) -> None:
        device = place.workspace.device.index
        _check(self.library.ep_gin_connect(self.connection, device, name, place.domain, place.domains))
        self.put_value = self.library.ep_gin_put_value_works(self.connection)

    def register(self, workspace: torch.Tensor) -> None:
        address, size = ctypes.c_void_p(workspace.data_ptr()), ctypes.c_int64(workspace.nbytes)
        error = self.library.ep_gin_register(self.connection, workspace.device.index, address, size)
        if error and not symmetric_memory.NETWORK_CAN_REGISTER:
            error += b" (before 2.14, torch's symmetric memory is closed to network cards: upgrade torch)"
        _check(error)

    def watch(self, step: Callable[[], object], members: Members, timeout: float) -> None:
        """Runs `step` in a thread, and stops waiting for it at the deadline, at Ctrl-C, or when a peer has failed.

        A rank that fails inside NCCL returns without telling its peers, whose wait there nothing can end.
        """
        outcome = self.step = Future()

        def run() -> None:
            try:
                outcome.set_result(step())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="torch_ep GIN set-up", daemon=True).start()
        deadline = time.monotonic() + timeout
        while not wait([outcome], _POLL).done:
            members.heed()
            if time.monotonic() > deadline:
                raise Unavailable(f"NCCL had not finished after {timeout:g} s; NCCL_DEBUG=INFO shows where it waits")
        outcome.result()

    def launch(self, stream: int, context: int, params: int) -> None:
        """Queues the exchange kernel. `context` and `params` are the host addresses of its arguments."""
        arguments = map(ctypes.c_void_p, (stream, context, params))
        if error := self.library.ep_gin_launch(self.connection, ctypes.c_bool(self.put_value), *arguments):
            raise RuntimeError(f"the GIN kernel did not launch: {error.decode()}")

    def close(self) -> None:
        if self.step is not None:
            self.step.add_done_callback(self._disconnect)  # at once, unless NCCL is still using the connection
            self.step = None

    def _disconnect(self, step: Future) -> None:
        # NCCL's proxy thread may still hold this rank's last flags, and the only way to ask has no deadline.
        time.sleep(_LINGER)
        self.library.ep_gin_close(self.connection)


def connect(place: Place, members: Members) -> Gin:
    """Collective. If any rank cannot use GIN, all raise `Unavailable`."""
    gin, timeout = Gin(), max(place.timeout, _LEAST_TIMEOUT)
    try:
        with members.all_or_none("loading it"):
            mine = gin.prepare(place)
        name = members.gather(mine)[place.rail]
        with members.all_or_none("connecting"):
            gin.watch(lambda: gin.join(place, name), members, timeout)
        with members.all_or_none("registering the workspace"):
            gin.watch(lambda: gin.register(place.workspace), members, timeout)
    except BaseException:
        gin.close()
        raise
    return gin
