"""The private names of transformers, and the hooks that it lacks. Checked against 5.17 and 5.27."""

import functools
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from packaging.version import Version
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import _disable_current_modes
from transformers import PreTrainedModel, modeling_utils
from transformers.integrations.moe import _grouped_linear
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from torch_ep._compat import hooks
from torch_ep._compat.patches import wrap

# Whether it has `EPImplementationInterface`, and a Trainer for models that are sharded already.
SHARDS_EXPERTS = Version(transformers.__version__).release >= (5, 27)

grouped_linear = _grouped_linear  # rows, [experts, out, in] matrices and each expert's end, on any device
real_tensors = _disable_current_modes  # a context in which new tensors have values, even under torch.export


def choose_quantizers(choose: Callable[[Any, Any], dict[str, type]]) -> None:
    """`choose` takes a model's config and the `quantization_config` argument, and overrides quantizers by method.

    `register_quantizer` refuses a method that has one, and a quantizer decides to dequantise before it sees the config.
    """

    def get(stock: Any, config: Any, requested: Any, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.dict(AUTO_QUANTIZER_MAPPING, choose(config, requested)):
            return stock(config, requested, *args, **kwargs)

    wrap(modeling_utils, "get_hf_quantizer", get)


def around_sharding(shard: Callable[..., Any]) -> None:
    """`shard(stock, model, plan, meshes)` replaces the sharding of a model, which no `EPImplementation` sees."""
    wrap(PreTrainedModel, "maybe_distribute_model", shard)
    PreTrainedModel.maybe_distribute_model = staticmethod(PreTrainedModel.maybe_distribute_model)


def summing_each_gradient_once() -> AbstractContextManager[Any]:
    """Around sharding. transformers 5.27 sums the gradient of a per-head norm over "tp" after it has been accumulated,
    which counts earlier micro-batches again."""
    from transformers.distributed.tensor_parallel import ReplicatedWithGradAllReduce

    def install(_: Any, module: nn.Module, mesh: DeviceMesh, **__: Any) -> nn.Module:
        module.register_forward_pre_hook(functools.partial(_sum_gradients, mesh))
        return module

    return mock.patch.object(ReplicatedWithGradAllReduce, "install_forward", install)


def _sum_gradients(mesh: DeviceMesh, module: nn.Module, _: Any) -> None:
    for parameter in module.parameters(recurse=False):  # Loading and FSDP replace them.
        if torch.is_grad_enabled() and parameter.requires_grad and not hooks.has(parameter, _sum):
            hooks.add(parameter, _sum, mesh)


def _sum(mesh: DeviceMesh, grad: Tensor) -> Tensor:
    dist.all_reduce(total := grad.clone(), group=mesh.get_group())
    return total


def holds_adapters(model: Any) -> bool:
    """Whether `add_adapter` or `load_adapter` has put PEFT's layers into the model itself, with no `PeftModel`."""
    return model._hf_peft_config_loaded


def rule_name(name: str) -> str:
    """A module's name as it stands in a parallel plan."""
    from transformers.distributed.parallel_utils import replace_layer_number_by_wildcard

    return replace_layer_number_by_wildcard(name)


def let_experts_implementation_be_set(modeling: types.ModuleType) -> None:
    """transformers looks for its decorator in the source of a model's file, and otherwise ignores the request."""
    for cls in vars(modeling).values():
        if isinstance(cls, type) and issubclass(cls, PreTrainedModel) and cls.__module__ == modeling.__name__:
            cls._can_set_experts_implementation_cached_value = True  # type: ignore[attr-defined]
