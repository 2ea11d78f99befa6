"""What `parallelize` does to a Hugging Face model, beyond splitting its experts. `integrations._kind` leads here."""

from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torch_ep._group import ExpertGroup
from torch_ep.integrations.transformers import _families, _generation, _install, _layout, _saving, _spread
from torch_ep.integrations.transformers._experts import attach
from torch_ep.integrations.transformers._layout import parameters
from torch_ep.integrations.transformers._spread import entrances
from torch_ep.training._kinds import Sizes

__all__ = ["attach", "check", "converted", "entrances", "parameters", "sizes"]


def check(model: nn.Module) -> None:
    _install.install()
    _families.share_configs(model)
    for each in _spread.pretrained_models(model):
        if getattr(each, "is_quantized", False) and not _layout.is_requested(each.config):
            raise ValueError(
                f"model was quantised with {each.quantization_method} for other kernels; if it is FP8 or MXFP4, call "
                'torch_ep.integrations.transformers.register() and load it with experts_implementation="torch_ep", '
                "and otherwise load it dequantised"
            )
    if reason := _families.why_unsupported(model):
        raise ValueError(f"torch_ep cannot spread the experts of {type(model).__name__}: {reason}")


def sizes(module: Any, name: str) -> Sizes:
    if getattr(getattr(module.config, "distributed_config", None), "enable_expert_parallel", False):
        raise ValueError(
            f"{name} has Hugging Face's own expert plan already; either load the model with "
            'DistributedConfig(ep_implementation="torch_ep") and leave out parallelize, or load it unsharded'
        )
    return _layout.sizes(module, name)


def converted(model: nn.Module, experts: list[nn.Module], group: ExpertGroup, mesh: DeviceMesh) -> None:
    _install.install()
    _spread.switch(model)
    _generation.install(model, _spread.mark(model, group, mesh))
    if not isinstance(model, FSDPModule):  # Under FSDP, all ranks have an image or none has.
        _families.visit_all_experts(model)
    _saving.gather_on_save(model)
