"""Which files make the package. torch_ep/meta and torch_ep/csrc are symbolic links, which builds follow."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["torch_ep", "torch_ep.*"]),
    include_package_data=False,
    package_data={
        "torch_ep": ["py.typed", "csrc/**/*.cu", "csrc/**/*.cuh", "csrc/**/*.h"],
        "torch_ep.cli": ["granite.npz", "granite.md"],
    },
)
