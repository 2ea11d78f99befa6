"""Builds the emulated GPU and the kernels with g++, through the product's cache on disk."""

import ctypes
import functools
import re
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.emulator._translate import translate
from torch_ep.backends.cuda.runtime.compile import CSRC, cached

MACHINE = Path(__file__).with_name("machine")
_FLAGS = ["-std=c++17", "-w", "-fPIC", "-shared", "-fno-strict-aliasing", "-fno-exceptions", "-ffp-contract=off"]
# The compiler calls `machine/memory.cpp` before each access.
_CHECKED = ["-fsanitize=kernel-address,alignment", "--param=asan-instrumentation-with-call-threshold=0"]
_CHECKED += ["--param=asan-stack=0", "--param=asan-globals=0"]
_building = threading.RLock()  # Ranks that are threads want the same kernel at the same time.


def _run(*command, text="", cwd=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=600, cwd=cwd, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr[:6000]}")
    return done.stdout


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="emulator-")


@functools.cache
def _compiler():
    return _run("g++", "-dumpmachine"), _run("g++", "-dumpfullversion")


def _load(text, flags, *also_read, mode=ctypes.RTLD_LOCAL):
    with tempfile.NamedTemporaryFile(suffix=".so", dir=_folder().name, delete=False) as file:
        path = Path(file.name)

    def build():
        _run("g++", *_FLAGS, *flags, "-", "-o", path, text=text, cwd=MACHINE)
        return path.read_bytes()

    path.write_bytes(cached((_compiler(), _FLAGS, flags, text, also_read), build))
    return ctypes.PyDLL(str(path), mode)  # It keeps the GIL, so launches run one at a time.


@functools.cache
def _machine():
    text = "".join(f'#include "{path.name}"\n' for path in sorted(MACHINE.glob("*.cpp")))
    files = [path.read_text() for path in sorted(MACHINE.iterdir())]
    library = _load(
        text,
        ["-O2", "-fno-semantic-interposition", "-Wl,-Bsymbolic-functions", "-xc++"],
        files,
        mode=ctypes.RTLD_GLOBAL,
    )
    library.emu_launch.restype = ctypes.c_char_p
    return library


@functools.cache
def _kernels(source):
    macros = [f"-D{name}={value}" for name, value in source.macros]
    text = _run(
        "g++",
        "-E",
        "-xc++",
        "-std=c++17",
        "-I.",
        "-include",
        MACHINE / "instructions.h",
        *macros,
        source.file,
        cwd=CSRC,
    )
    text = translate(text.replace(f"{MACHINE}/", ""))  # Without the path, all checkouts share their builds.
    return _load(text, ["-Og", "-g1", "-nodefaultlibs", *_CHECKED, "-fvisibility=hidden", "-xc++-cpp-output"])


def libraries(source):
    """The emulated GPU, and the kernels of a `Source`, whose file may also be an absolute path."""
    with _building:
        return _machine(), _kernels(source)


def with_lines(report, kernels):
    """Replaces the offsets in a report by the lines that they stand for, from the innermost outwards."""

    @functools.cache
    def lines(offsets):
        found = _run("addr2line", "-i", "-e", kernels._name, *re.findall(r"\w+", offsets))
        return " " + " < ".join(re.findall(r"\w+\.cuh?:\d+", found))

    return re.sub(r"( @\w+)+", lambda match: lines(match[0]), report)
