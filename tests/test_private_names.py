"""Only torch_ep/_compat/ uses a private name of torch's, which makes it the one place to look when one is renamed."""

import ast
import os
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parents[1] / "torch_ep"
# Public in spite of the underscore: those of named tuples and ctypes, and `os._exit`.
PYTHON = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_fields_", "_type_", "_length_", "_exit"}
BY_NAME = {"getattr", "hasattr", "setattr", "delattr"}
MODULE = torch.nn.Module()


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def own_names(tree):
    """What a file defines. An attribute counts only if it is set on `self`: on another object, that may be a patch."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name
        if isinstance(node, (ast.Module, ast.ClassDef)):
            for statement in node.body:
                if isinstance(statement, (ast.Assign, ast.AnnAssign)):
                    names = (name for name in ast.walk(statement) if isinstance(name, ast.Name))
                    yield from (name.id for name in names if isinstance(name.ctx, ast.Store))


def uses(tree, may_be_torchs):
    """The private names that are reached through an import of torch, or on any object if `may_be_torchs(name)`."""
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if path.split(".")[0] == "torch":
                    imported.add(alias.asname or alias.name.split(".")[0])
                    if any(map(is_private, path.split("."))):
                        yield node.lineno, path
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                pass
            case ast.Call(func=ast.Name(id=call), args=[owner, ast.Constant(value=str(name)), *_]) if call in BY_NAME:
                pass
            case _:
                continue
        if is_private(name) and name not in PYTHON:
            path = ast.unparse(owner)
            if path.split(".")[0] in imported or may_be_torchs(name):
                yield node.lineno, f"{path}.{name}"


def test_private_names_of_torch_are_only_in_compat():
    paths = [Path(folder, name) for folder, _, names in os.walk(PACKAGE, followlinks=True) for name in names]
    trees = {path.relative_to(PACKAGE): ast.parse(path.read_text()) for path in paths if path.suffix == ".py"}
    trees = {path: tree for path, tree in trees.items() if path.parts[0] != "_compat"}
    ours = {path.stem for path in paths} | {name for tree in trees.values() for name in own_names(tree)}
    assert "_backend" in ours

    def on_a_tensor_or_module(name):
        return hasattr(torch.Tensor, name) or hasattr(MODULE, name)

    found = [
        f"{path}:{line}: {name}"
        for path, tree in trees.items()
        # An integration also meets the private names of its own framework.
        for line, name in uses(tree, on_a_tensor_or_module if "integrations" in path.parts else lambda n: n not in ours)
    ]
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("import torch._dynamo", 1),
        ("from torch.utils import _pytree", 1),
        ("import torch.distributed as dist; dist._ours", 1),
        ("getattr(tensor, '_version')", 1),
        ("module._parameters = {}", 1),
        ("import torch; torch.__version__; group._ours; pair._replace(a=1)", 0),
    ],
)
def test_each_kind_of_use_is_seen(code, count):
    assert len(list(uses(ast.parse(code), lambda name: name != "_ours"))) == count
