"""Rewrites a job's configuration."""

import copy

from torchtitan.config.transform import ModelConfigTransform, apply_transforms
from torchtitan.models.base.module import Module
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.trainer import Trainer

from torch_ep._settings import check_count
from torch_ep.integrations.torchtitan import _checks
from torch_ep.integrations.torchtitan._experts import FusedExperts
from torch_ep.integrations.torchtitan._runtime import Runtime


def with_torch_ep(
    config: Trainer.Config,
    *,
    headroom: int = 8,
    spare_experts: int = 2,
    ranks_per_domain: int | None = None,
    backend: str = "auto",
    timeout: float | None = None,
) -> Trainer.Config:
    """A copy of `config` whose routed experts run on `mega_moe`. Call it last, once the job's settings are final.

    Parameters keep their names, shapes and sharding. After a fault, all ranks raise before the optimizer's update.

    Args:
        headroom: the SMs that the experts leave free for FSDP's collectives.
        spare_experts, ranks_per_domain, backend: as in `ExpertGroup`.
        timeout: as in `ExpertGroup`. By default `comm.init_timeout_seconds`, which allows for compiling.
    """
    _check_job(config)
    check_count("headroom", headroom, least=0)
    config = copy.deepcopy(config)
    config.dist_moe_runtime = Runtime.Config(
        headroom=headroom,
        spare_experts=spare_experts,
        ranks_per_domain=ranks_per_domain,
        backend=backend,
        timeout=config.comm.init_timeout_seconds if timeout is None else timeout,
        cuda_graphs=not config.training.disable_cuda_graphs,
    )
    config.optim = _checks.before_updates(config.optim)
    if config.validator is not None:
        config.validator = _checks.after_validation(config.validator)
    return apply_transforms(config, [_FuseExperts()])


def _check_job(config: Trainer.Config) -> None:
    if not isinstance(config, Trainer.Config):
        raise TypeError(f"config must be a torchtitan Trainer.Config, got {type(config).__qualname__}")
    if config._owner.__module__.startswith("torchtitan.experiments."):
        raise ValueError(f"torch_ep does not run under {config._owner.__name__}; use a Trainer.Config")
    if isinstance(config.dist_moe_runtime, Runtime.Config):
        raise ValueError("this config has been through with_torch_ep already; call it once, as the recipe's last step")
    if config.dist_moe_runtime is not None:
        raise ValueError("torch_ep takes the place of Dist-MoE; leave out DistMoeTransform and dist_moe_runtime")
    if (dtype := config.training.mixed_precision_param) != "bfloat16":
        raise ValueError(f"torch_ep needs training.mixed_precision_param = 'bfloat16', got {dtype!r}")


class _FuseExperts(ModelConfigTransform):
    def transform(self, model: Module.Config) -> Module.Config:
        found = list(model.traverse(RoutedExperts.Config))
        if not found:
            raise ValueError(f"the model ({type(model).__qualname__}) has no RoutedExperts; leave with_torch_ep out")
        sizes = {}
        for name, stock, parent, field in found:
            try:
                fused = FusedExperts.Config.replacing(stock)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            sizes[fused.w2.group_size, fused.w2.out_features, fused.top_k] = name
            if isinstance(parent, list):
                parent[field] = fused
            else:
                setattr(parent, field, fused)
        if len(sizes) > 1:
            seen = ", ".join(f"{name} has {size}" for size, name in sizes.items())
            raise ValueError(f"all layers share one group, so they need one (num_experts, dim, top_k), but {seen}")
        return model
