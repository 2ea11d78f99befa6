"""Compiles `csrc/` with NVRTC, through cuda-core and its disk cache. Needs no GPU."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from torch_ep.backends.cuda._source import flatten

_importing = threading.Lock()  # cuda.core swaps its own module, which a second thread can catch half done


class Source(NamedTuple):
    """One file of `csrc/`, and the macros that specialise it."""

    file: str
    macros: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, file: str, dtype: torch.dtype = torch.bfloat16, **macros: int) -> "Source":
        macros["half"] = dtype == torch.float16
        return cls(file, tuple((f"EP_{name.upper()}", int(value)) for name, value in macros.items()))


def architecture(capability: tuple[int, int]) -> str:
    # wgmma and setmaxnreg exist only under Hopper's own target.
    return "sm_90a" if capability == (9, 0) else "sm_{}{}".format(*capability)


def compile_cubin(source: Source, arch: str, *, report: Any = None) -> bytes:
    """With `report`, a text stream, the cache is bypassed and ptxas's resource report is written there."""
    with _importing:
        from cuda.core import Program, ProgramOptions
        from cuda.core.utils import FileStreamProgramCache

    options = ProgramOptions(
        name=source.file,
        arch=arch,
        std="c++17",
        device_as_default_execution_space=True,
        diag_suppress=177,  # constants that only Python reads
        define_macro=[(name, str(value)) for name, value in source.macros] or None,
        ptxas_options=["-v"],
        # NVRTC's own cache lives in the driver, and would swallow the report.
        no_cache=True,
    )
    program = Program(flatten(source.file), "c++", options=options)
    if report is not None:
        return bytes(program.compile("cubin", logs=report).code)
    with FileStreamProgramCache() as cache:
        return bytes(program.compile("cubin", cache=cache).code)


def compile_together(sources: tuple[Source, ...], report: Any = None) -> None:
    """Puts Hopper kernels in the disk cache, in the time that the slowest takes. `report` is as above."""
    with ThreadPoolExecutor(len(sources)) as pool:
        list(pool.map(functools.partial(compile_cubin, arch="sm_90a", report=report), sources))
