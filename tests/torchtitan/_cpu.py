"""What torchtitan's Trainer lacks on the CPU: a device module, a few kernels, and collectives that gloo has.

Import it before the rest of torchtitan, whose modules copy the device at import.
"""

import functools
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

pytest.importorskip("torchtitan", minversion="0.4")

from torchtitan.tools import utils


def _nothing(*args, **kwargs):
    return None


utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=2**30),
    memory_stats=lambda device: {},
    is_initialized=_nothing,
    empty_cache=_nothing,
    reset_peak_memory_stats=_nothing,
    set_device=_nothing,
    synchronize=_nothing,
)
utils.get_local_device = lambda: torch.device("cpu")
utils.get_peak_flops = lambda name: 1.0

from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402


def _attention(q, k, v, starts, *_, scale, window_size, enable_gqa=False, num_splits=None):
    places = torch.arange(len(q))
    documents = torch.bucketize(places, starts[1:], right=True)
    mask = (documents[:, None] == documents) & (places[:, None] >= places)
    heads = (each.transpose(0, 1).float() for each in (q, k, v))
    return F.scaled_dot_product_attention(*heads, mask, scale=scale, enable_gqa=enable_gqa).transpose(0, 1).to(q.dtype)


def _sum_gradients(model, stock=fsdp.disable_fsdp_gradient_division):
    stock(model)
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)


def _uneven_all_to_all(outputs, inputs, group):
    sizes, whole = [len(each) for each in outputs], torch.cat(outputs)
    dist.all_to_all_single(whole, torch.cat(inputs), sizes, [len(each) for each in inputs], group)
    for output, part in zip(outputs, whole.split(sizes), strict=True):
        output.copy_(part)


def _add_product(total, a, b, dtype, *, beta=1, alpha=1, out=None):
    return torch.addmm(total.to(dtype), a.to(dtype), b.to(dtype), beta=beta, alpha=alpha, out=out)


attention._varlen_attn = _attention
fsdp.disable_fsdp_gradient_division = _sum_gradients


@functools.cache
def patch_torch():
    """Only for the processes that train, since other tests would see it."""
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
    kernels.impl("addmm.dtype", _add_product, "CPU")
    kernels.impl("addmm.dtype_out", _add_product, "CPU")
    dist.all_to_all = _uneven_all_to_all
    return kernels
