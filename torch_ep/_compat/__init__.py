"""Every private torch name and patch, each with the versions that need it.

A private name is looked up when its feature is first used, so a rename breaks that feature and not the import.
"""

import torch
from packaging.version import Version

# The release alone, so that nightlies and source builds count as the version that they lead to.
TORCH = Version(torch.__version__).release[:2]
