"""The structs that Python derives from the headers are the compiler's."""

import ctypes
import shutil
import subprocess

import pytest

from torch_ep.backends.cuda.runtime.compile import CSRC
from torch_ep.backends.cuda.runtime.structs import C, declarations, leaves, parse

HEADERS = sorted(str(path.relative_to(CSRC)) for path in CSRC.glob("*/params.cuh"))


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize("header", HEADERS)
def test_sizes_offsets_and_constants_are_the_compilers(header):
    claims = []
    for name, kind in vars(declarations(header)).items():
        if isinstance(kind, int):
            claims.append(f"{name} == {kind}")
        elif isinstance(kind, type) and issubclass(kind, ctypes.Structure):
            claims.append(f"sizeof({name}) == {ctypes.sizeof(kind)}")
            for field, field_type in kind._fields_:
                claims.append(f"__builtin_offsetof({name}, {field}) == {getattr(kind, field).offset}")
                claims.append(f"sizeof({name}::{field}) == {ctypes.sizeof(field_type)}")
    assert len(claims) > 20
    program = f'#include "{header}"\nusing namespace ep;\n' + "".join(f"static_assert({each});\n" for each in claims)
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{CSRC}", "-xc++", "-"]
    done = subprocess.run(command, input=program, capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "struct A { int a, b; };",
        "struct A { u32 r[kN]; };",
        "struct A { u32 r[2][3]; };",
        "struct A { u32 r[2 * 3]; };",
        "struct A { int a = 1; };",
        "struct A { int a : 3; };",
        "struct A { bool a; };",
        "struct A { unsigned int a; };",
        "struct A { int f() { return 1; } };",
        "struct alignas(16) A { int a; };",
        "struct alignas(16) A { int a[4]; }; struct B { int b; A a; };",
        "union A { int a; };",
        "enum E { kA = 1 << 2 };",
        "constexpr int kA = 2 * 3;",
        "#if 0\nstruct A { int a; };\n#endif",
    ],
)
def test_what_it_cannot_read_is_refused(text):
    with pytest.raises(ValueError, match="cannot"):
        parse(text, {})


def test_a_constant_can_be_a_length():
    assert ctypes.sizeof(parse("constexpr int kN = 3; struct A { u32 r[kN]; };", {})["A"]) == 12


def test_structs_are_filled_by_keyword():
    found = list(leaves(C.PublishParams, {"copies": [{}, {"stride": 5}], "tokens": 7}))
    assert found == [(32, ctypes.c_int64, 5), (48, ctypes.c_int32, 7)]
    with pytest.raises(ValueError, match="no field 'token'"):
        list(leaves(C.PublishParams, {"token": 7}))
    with pytest.raises(ValueError, match="3 items"):
        list(leaves(C.PublishParams, {"copies": [{}] * 3}))
