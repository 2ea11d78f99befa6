"""Importing this package registers `torch.ops.ep`. Private: the ops are the interface."""

from torch_ep.ops import _combine, _counts, _dispatch, _dispatch_fp8, _mega_moe, _rail_barrier, _scales  # noqa: F401
