"""`ep::_refuse_scale_gradient`.

A compiled backward gives zeros to an output that nothing used. So only its values tell a gradient that would be lost.
"""

import torch
from torch import Tensor

from torch_ep.meta import _quantized as meta
from torch_ep.ops import _library

LOST = (
    "a gradient reached the scales of quantised tokens, from where it cannot go on to the tokens; use "
    "torch_ep.dequantize, return the gradient for `.source`, or quantise detached tokens"
)


def _run(grad: Tensor) -> Tensor:
    # A capture cannot read values, and the warm-up before it has.
    if not (grad.is_cuda and torch.cuda.is_current_stream_capturing()) and grad.any():
        raise RuntimeError(LOST)
    return grad.new_zeros(())


refuse_gradient = _library.define(meta.SCALES_SCHEMA, _run, meta.fake_refusal, ordered=False)
