"""Expert parallelism for mixture-of-experts models as ordinary PyTorch ops."""

import torch as _torch
from packaging.version import Version as _Version

__version__ = "0.2.0"

# Compare releases, so that nightlies and source builds of 2.11 pass.
if _Version(_torch.__version__).release < (2, 11):
    raise ImportError(f"torch_ep needs torch 2.11 or later, found {_torch.__version__}; run pip install -U torch")

from torch_ep import nn
from torch_ep._activations import GeGLU, ReLU2, SwiGLU
from torch_ep._api import Routed, combine, dispatch, mega_moe, rail_barrier
from torch_ep._group import ExpertGroup, workspace_bytes
from torch_ep._lora import LoRA
from torch_ep._quantized import Quantized, dequantize, quantize
from torch_ep.backends._faults import CapacityError, Error, OutOfStepError, PeerTimeoutError, RoutingError
from torch_ep.integrations import _kind  # noqa: F401 (lets parallelize find Hugging Face's experts)
from torch_ep.training._checkpoint import checkpoint_policy
from torch_ep.training._clip import clip_grad_norm_
from torch_ep.training._parallelize import parallelize

__all__ = [
    "CapacityError",
    "Error",
    "ExpertGroup",
    "GeGLU",
    "LoRA",
    "OutOfStepError",
    "PeerTimeoutError",
    "Quantized",
    "ReLU2",
    "Routed",
    "RoutingError",
    "SwiGLU",
    "checkpoint_policy",
    "clip_grad_norm_",
    "combine",
    "dequantize",
    "dispatch",
    "mega_moe",
    "nn",
    "parallelize",
    "quantize",
    "rail_barrier",
    "workspace_bytes",
]
