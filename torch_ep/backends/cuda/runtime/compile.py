"""Compiles `csrc/` with NVRTC, and keeps the results on disk. Needs no GPU.

NVRTC and its bindings are the ones that a CUDA build of torch brings, so they are of torch's own CUDA release.
"""

import functools
import hashlib
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch

CSRC = Path(__file__).parents[3] / "csrc"

_log = logging.getLogger("torch_ep")


class Source(NamedTuple):
    """One file of `csrc/`, and the macros that specialise it."""

    file: str
    macros: tuple[tuple[str, int | str], ...] = ()

    @classmethod
    def of(cls, file: str, dtype: torch.dtype = torch.bfloat16, **macros: int | str) -> "Source":
        macros["half"] = dtype == torch.float16
        values = (value if isinstance(value, str) else int(value) for value in macros.values())
        return cls(file, tuple((f"EP_{name.upper()}", value) for name, value in zip(macros, values, strict=True)))


@functools.cache
def flatten(name: str) -> str:
    """A source file with its includes pasted in, so that the compile cache's key covers every line."""
    seen = set()

    def paste(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (CSRC / name).read_text(encoding="utf-8").replace("#pragma once", "")
        return re.sub(r'^#include "(.+)"$', lambda match: paste(match[1]), text, flags=re.MULTILINE)

    return paste(name)


def architecture(capability: tuple[int, int]) -> str:
    """A GPU's own target, or else the first of its major version, whose cubins run on the later ones too."""
    major, minor = capability
    known = _result(_nvrtc().nvrtcGetSupportedArchs())
    best = next((number for number in (10 * major + minor, 10 * major) if number in known), None)
    if best is None:
        raise RuntimeError(
            "NVRTC {}.{} cannot compile for a GPU of compute capability {}.{}: install a build of torch for a CUDA "
            "release that supports it".format(*nvrtc_version(), *capability)
        )
    # wgmma and setmaxnreg exist only under Hopper's own target.
    return "sm_90a" if capability == (9, 0) else f"sm_{best}"


def compile_cubin(source: Source, arch: str, *, report: TextIO | None = None) -> bytes:
    """With `report`, the cache is not read, and the compiler's warnings and resource report are written there."""
    options = [
        f"--gpu-architecture={arch}",
        "--std=c++17",
        "--device-as-default-execution-space",
        "--diag-suppress=177",  # constants that only Python reads
        "--ptxas-options=-v",
        *(f"--define-macro={name}={value}" for name, value in source.macros),
    ]
    if nvrtc_version() >= (12, 9):
        options.append("--no-cache")  # From this release on NVRTC has a cache in the driver, which swallows the report.
    text = flatten(source.file)
    build = functools.partial(_compile, source.file, text, options, report)
    return cached((nvrtc_version(), options, text), build, refresh=report is not None)


def compile_together(sources: Iterable[Source], report: TextIO | None = None, arch: str = "sm_90a") -> None:
    """Puts kernels in the cache, side by side. `report` is as above."""
    with ThreadPoolExecutor() as pool:
        list(pool.map(functools.partial(compile_cubin, arch=arch, report=report), dict.fromkeys(sources)))


_unsaved: dict[Path, bytes] = {}  # what the disk did not take


def cached(key: object, build: Callable[[], bytes], *, refresh: bool = False) -> bytes:
    """What `build` returns, or returned to any process for a key with this `repr`. `refresh` builds it in any case."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch_ep")
    entry = folder / hashlib.sha256(repr(key).encode()).hexdigest()
    if not refresh:
        with suppress(OSError):
            return _unsaved.get(entry) or entry.read_bytes()
    code = build()
    draft = entry.with_suffix(f".{uuid.uuid4().hex}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(code)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(entry)  # Other ranks see the whole entry or none, even after a crash.
    except OSError as error:
        if not _unsaved:
            _log.warning("Every process compiles its own kernels (%s). Set XDG_CACHE_HOME to a writable folder.", error)
        _unsaved[entry] = code
        with suppress(OSError):
            draft.unlink()
    return code


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    """Raises, with the cure, if there is no NVRTC to be had."""
    return _nvrtc().nvrtcVersion()[1:]


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        _result(nvrtc.nvrtcVersion())  # The first call loads the library.
    except (ImportError, RuntimeError) as error:
        major = (torch.version.cuda or "13").split(".")[0]
        raise RuntimeError(
            f"NVRTC did not load ({error}). It comes with torch's CUDA wheels; beside another build of torch, run: "
            f'pip install "cuda-bindings=={major}.*" "cuda-toolkit[nvrtc]=={major}.*"'
        ) from error
    return nvrtc


def _result(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"a call to NVRTC failed: {returned[0].name}")
    return returned[-1]


def _compile(name: str, text: str, options: list[str], report: TextIO | None) -> bytes:
    nvrtc = _nvrtc()
    program = _result(nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), 0, [], []))
    try:
        (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = bytearray(_result(nvrtc.nvrtcGetProgramLogSize(program)))
        _result(nvrtc.nvrtcGetProgramLog(program, log))
        messages = log.rstrip(b"\0").decode(errors="replace")
        if failure:
            release = "{}.{}".format(*nvrtc_version())
            raise RuntimeError(f"NVRTC {release} did not compile {name} with {' '.join(options)}:\n{messages}")
        if report is not None:
            report.write(messages)
        cubin = bytearray(_result(nvrtc.nvrtcGetCUBINSize(program)))
        _result(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
