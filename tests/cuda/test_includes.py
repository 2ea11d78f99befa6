"""Includes in `csrc/` go one way, and only a kernel's own file chooses its variant."""

import re
from pathlib import Path

CSRC = Path(__file__).parents[2] / "csrc"
BASE = {"layout", "ptx"}
MAY_INCLUDE = {
    "layout": set(),
    "ptx": {"layout"},
    "comm": BASE,
    "routing": BASE | {"comm"},
    "rails": BASE | {"comm"},
    "barrier": BASE | {"comm", "rails"},
    "balance": {"layout"},
    "gemm": BASE | {"comm"},
    "scheduler": BASE | {"comm", "gemm"},
    "adapters": BASE | {"gemm"},
    "moe": BASE | {"comm", "gemm", "scheduler", "adapters"},
    "quantized": BASE | {"gemm", "moe"},
    "portable": BASE | {"quantized"},
}


def test_includes_go_one_way():
    files = sorted(CSRC.glob("*/*.cu*"))
    assert {file.parent.name for file in files} == set(MAY_INCLUDE)
    for file in files:
        own = file.parent.name
        included = set(re.findall(r'^#include "(\w+)/', file.read_text(), re.MULTILINE))
        assert included <= MAY_INCLUDE[own] | {own}, file


def test_the_pipeline_reads_no_macro_of_a_variant():
    for file in [*CSRC.glob("gemm/*"), *CSRC.glob("scheduler/*"), *CSRC.glob("quantized/*")]:
        assert set(re.findall(r"\bEP_\w+", file.read_text())) <= {"EP_INLINE", "EP_CEIL_DIV"}, file
