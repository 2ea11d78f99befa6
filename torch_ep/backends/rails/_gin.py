"""NCCL's GPU-initiated networking (GIN): builds `csrc/rails/gin.cu`, and connects one communicator per rail."""

import ctypes
import functools
import hashlib
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from torch_ep.backends._contract import Members
from torch_ep.backends.cuda._domain import Domain
from torch_ep.backends.cuda._launch import Launcher
from torch_ep.backends.cuda._source import flatten

_T = TypeVar("_T")
_FIRST_VERSION = 22807  # with GIN
_LARGEST_PUT = 2**30  # bytes
_ID_BYTES = 128
_LINGER = 0.05  # seconds


class Unavailable(Exception):
    """Why a group cannot use GIN."""


def find_nvcc() -> str | None:
    from cuda.pathfinder import find_nvidia_binary_utility

    return find_nvidia_binary_utility("nvcc") or shutil.which("nvcc")


def build(nccl: Path, arch: str) -> bytes:
    """The shared library, for the `libnccl.so.2` at `nccl`. Needs no GPU, and is cached on disk."""
    from cuda.core.utils import FileStreamProgramCache

    if (nvcc := find_nvcc()) is None:
        raise Unavailable("its kernel is built by nvcc, which was not found")
    source = flatten("rails/gin.cu")
    options = [f"-arch={arch}", f"-I{nccl.parents[1] / 'include'}", f"-L{nccl.parent}", f"-l:{nccl.name}"]
    options += ["-std=c++17", "--expt-relaxed-constexpr", "-shared", "-Xcompiler=-fPIC", "--diag-suppress=177"]
    options.append(f"-L{Path(nvcc).parents[1] / 'lib'}")  # where nvcc's wheel has the runtime, though it looks in lib64
    key = hashlib.sha256(repr((source, nvcc, options, nccl.stat().st_size, nccl.stat().st_mtime)).encode()).digest()
    with FileStreamProgramCache() as cache, tempfile.TemporaryDirectory() as folder:
        if (library := cache.get(key)) is None:
            Path(folder, "gin.cu").write_text(source, encoding="utf-8")
            run = subprocess.run([nvcc, "gin.cu", *options, "-o", "gin.so"], cwd=folder, capture_output=True, text=True)
            if run.returncode:
                raise Unavailable(f"nvcc could not build its kernel against {nccl}:\n{run.stderr[-2000:]}")
            library = cache[key] = Path(folder, "gin.so").read_bytes()
        return bytes(library)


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
    put_value = False  # whether flags go by `putValue`, or by a `put` of 4 bytes

    def prepare(self, domain: Domain) -> bytes:
        """Returns the name of the rail's communicator, if this rank is its first."""
        block = domain.config.max_tokens // domain.parts * domain.config.hidden * 2
        if block > _LARGEST_PUT:
            raise Unavailable(f"one put moves at most {_LARGEST_PUT} bytes, and max_tokens rows are {block}")
        self.library = _library("sm_{}{}".format(*torch.cuda.get_device_capability(domain.device)))
        self.connection = (ctypes.c_int64 * (self.library.ep_gin_connection_bytes() // 8))()
        name = ctypes.create_string_buffer(_ID_BYTES)
        _check(self.library.ep_gin_prepare(None if domain.first_rank else name))
        return name.raw

    def join(self, domain: Domain, name: bytes) -> None:
        _check(self.library.ep_gin_connect(self.connection, name, domain.first_rank // domain.ranks, domain.parts))
        self.put_value = self.library.ep_gin_put_value_works(self.connection)

    def register(self, workspace: torch.Tensor) -> None:
        address, size = ctypes.c_void_p(workspace.data_ptr()), ctypes.c_int64(workspace.nbytes)
        _check(self.library.ep_gin_register(self.connection, address, size))

    def launch(self, launcher: Launcher, params: Any) -> None:
        arguments = ctypes.c_void_p(launcher.stream), ctypes.byref(launcher.context), ctypes.byref(params)
        if error := self.library.ep_gin_launch(self.connection, ctypes.c_bool(self.put_value), *arguments):
            raise RuntimeError(f"the GIN kernel did not launch: {error.decode()}")

    def close(self) -> None:
        if self.connection is not None:
            # NCCL's proxy thread may still hold this rank's last flags, and the only way to ask has no deadline.
            time.sleep(_LINGER)
            self.library.ep_gin_close(self.connection)
            self.connection = None


def connect(domain: Domain, members: Members) -> Gin:
    """Collective. If any rank cannot use GIN, all raise `Unavailable`."""
    gin = Gin()

    def together(step: Callable[[], _T]) -> list[_T]:
        outcome: _T | Unavailable
        try:
            outcome = step()
        except Unavailable as reason:
            outcome = reason
        except (OSError, RuntimeError) as error:  # from finding or loading a library
            outcome = Unavailable(str(error))
        outcomes = members.gather(outcome)
        for each in outcomes:
            if isinstance(each, Unavailable):
                gin.close()
                raise each
        return outcomes

    name = together(lambda: gin.prepare(domain))[domain.rank]
    together(lambda: gin.join(domain, name))
    together(lambda: gin.register(domain.workspace))
    return gin
