"""Runs the routed experts of a torchtitan job on `mega_moe`. A recipe ends with `return with_torch_ep(config)`."""

import torchtitan as _torchtitan
from packaging.version import Version as _Version

# torchtitan renames much of its configuration in every release.
if _Version(_torchtitan.__version__).release[:2] != (0, 4):
    raise ImportError(
        f"torch_ep works with torchtitan 0.4, found {_torchtitan.__version__}; run pip install 'torchtitan==0.4.*'"
    )

from torch_ep.integrations.torchtitan._recipe import with_torch_ep

__all__ = ["with_torch_ep"]
