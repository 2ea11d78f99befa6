"""A wheel, an sdist and a git URL each install outside the checkout, whole, and run the demo and the quick start."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import Distribution
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import torch_ep
from tests.test_docs import README, examples

ROOT = Path(__file__).parents[1]
SOURCES = ("torch_ep", "meta", "csrc", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "CHANGELOG.md")


def run(*command, cwd, **options):
    return subprocess.check_output(command, cwd=cwd, text=True, timeout=600, **options)


def files(package):
    return {
        (Path(folder) / name).relative_to(package)
        for folder, _, names in os.walk(package, followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }


def build(kind, checkout):
    run(sys.executable, "-c", f"from setuptools import build_meta; build_meta.build_{kind}('dist')", cwd=checkout)
    (archive,) = (checkout / "dist").iterdir()
    return archive


def commit(checkout):
    if not shutil.which("git"):
        pytest.skip("needs git")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        run(*git, *command, cwd=checkout)
    return f"git+{checkout.as_uri()}"


def quick_start(folder, ranks, **environment):
    """Runs the README's script as it stands: under torchrun with so many ranks, or with None by itself."""
    (folder / "moe.py").write_text(examples(README))
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"
    output = run(sys.executable, *(torchrun if ranks else ()), "moe.py", cwd=folder, env=os.environ | environment)
    ranks = ranks or 1
    for rank in range(ranks):
        assert f"rank {rank} of {ranks} has gradients for {8 // ranks} experts" in output


@pytest.mark.parametrize(("kind", "size"), [("wheel", 2), ("sdist", 1), ("git", 1)])
def test_installs_and_runs(kind, size, tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    shutil.copytree(
        ROOT,
        checkout,
        symlinks=True,
        ignore=lambda folder, names: set(names) - set(SOURCES) if Path(folder) == ROOT else ["__pycache__"],
    )
    source = commit(checkout) if kind == "git" else build(kind, checkout)
    install = ("pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--target", site)
    run(sys.executable, "-m", *install, source, cwd=tmp_path)
    shutil.rmtree(checkout)

    assert files(site / "torch_ep") == files(ROOT / "torch_ep")
    (info,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {"torch_ep", info.name}
    assert Distribution.at(info).version == torch_ep.__version__
    assert f"## {torch_ep.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
    assert "Tag: py3-none-any" in (info / "WHEEL").read_text()
    # Pinning what torch pins, or a package that pins torch, would make pip replace the user's torch.
    for needed in map(Requirement, Distribution.at(info).requires):
        if needed.name.startswith(("torch", "cuda", "nvidia", "triton")):
            assert all(bound.operator == ">=" for bound in needed.specifier), needed
    # `python -m` looks in the current folder first, so this copy wins over any other that is installed.
    demo = run(sys.executable, "-m", "torch_ep", "demo", "--no-compile", "--steps=10", f"--ranks={size}", cwd=site)
    assert "tokens per second" in demo
    if kind != "sdist":
        quick_start(site, ranks=2 if kind == "wheel" else None, CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
def test_the_quick_start_under_torchrun_on_the_gpus(tmp_path):
    quick_start(tmp_path, ranks=min(2, torch.cuda.device_count()), PYTHONPATH=str(ROOT))
