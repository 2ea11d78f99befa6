"""Low-rank adapters. L experts per rank."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_ep._compat import tracing


class LoRA(NamedTuple):
    """An adapter, with which each expert's matrix W acts as `W + scale * b @ a`. That sum is never formed.

    Attributes:
        a: [L, r, inputs], with r from 1 to 128. Float32 or the tokens' dtype, with any strides, as is `b`.
        b: [L, outputs, r], ordered like the rows of W.
        scale: A finite number.
    """

    a: Tensor
    b: Tensor
    scale: float = 1.0


tracing.name_for_export(LoRA, "torch_ep.LoRA")
torch.serialization.add_safe_globals([LoRA])
