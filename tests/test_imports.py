"""Imports go one way: a part of the package uses only the parts below it."""

import ast
import subprocess
import sys
from pathlib import Path

import torch_ep

PACKAGE = Path(torch_ep.__file__).parent
# From the bottom up. Each is a folder or a module of the package.
PARTS = [
    "_compat",
    "_lora",
    "meta",
    "backends",
    "_settings",
    "_meeting",
    "_members",
    "_topology",
    "_connect",
    "ops",
    "_group",
    "_quantized",
    "_activations",
    "_api",
    "training",
    "nn",
    "integrations",
    "__init__",
    "testing",
    "cli",
    "__main__",
]


def parts_imported_by(path):
    """Also inside functions, where a cycle would not fail."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            above = path.relative_to(PACKAGE.parent).parts[: -node.level]  # empty unless the import is relative
            names = [".".join(filter(None, (*above, node.module, alias.name))) for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, part, *_ in (f"{name}.".split(".") for name in names):
            if package == "torch_ep":
                yield (
                    part
                    if (PACKAGE / part).with_suffix(".py").exists() or (part and (PACKAGE / part).is_dir())
                    else "__init__"
                )


def test_no_part_imports_one_above_it():
    paths = [*PACKAGE.rglob("*.py"), *(PACKAGE / "meta").glob("*.py")]  # The second is a link.
    upward = set()
    for path in paths:
        name = path.relative_to(PACKAGE)
        own = Path(name.parts[0]).stem
        assert own in PARTS, f"give {own} its place in PARTS"
        upward |= {
            f"{name} imports {part}" for part in parts_imported_by(path) if part not in PARTS[: PARTS.index(own) + 1]
        }
    assert not sorted(upward)


def test_importing_the_package_loads_nothing_that_takes_seconds():
    slow = "transformers", "torch_tensorrt", "torch.distributed.tensor", "torch.distributed.fsdp"
    code = f"import sys, torch_ep; print([name for name in {slow} if name in sys.modules])"
    done = subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True, text=True, timeout=120)
    assert done.stdout.strip() == "[]", done.stdout + done.stderr
