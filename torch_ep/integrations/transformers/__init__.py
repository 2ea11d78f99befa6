"""Hugging Face's MoE models on torch_ep. Parameters stay in place, under their own names."""

from torch import nn

from torch_ep._group import ExpertGroup
from torch_ep._settings import MAX_SPARE_EXPERTS, check_count, is_timeout
from torch_ep.integrations.transformers import _install, _sharded

__all__ = ["group_of", "register"]


def register(
    *, max_tokens: int | None = None, headroom: int | None = None, spare_experts: int = 2, timeout: float = 300.0
) -> None:
    """Makes `experts_implementation="torch_ep"` and `DistributedConfig(ep_implementation="torch_ep")` available.

    The arguments apply to the models that are loaded with a `DistributedConfig` from now on.

    Args:
        max_tokens: the most tokens that one rank passes in one call of the model. None follows the inputs.
        headroom: the SMs that the experts leave free. None is 8 beside FSDP's collectives, and 2 without them.
        spare_experts, timeout: as in `ExpertGroup`.
    """
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    if headroom is not None:
        check_count("headroom", headroom, least=0)
    check_count("spare_experts", spare_experts, MAX_SPARE_EXPERTS, least=0)
    if not is_timeout(timeout):
        raise ValueError(f"timeout must be a positive and finite number of seconds, got {timeout!r}")
    _install.install()
    _sharded.settings = _sharded.Settings(max_tokens, headroom, spare_experts, timeout)


def group_of(model: nn.Module) -> ExpertGroup:
    """The group that the experts of `model` are spread over, for its `reset()`, `close()` and `expert_load`."""
    for module in model.modules():
        if (group := getattr(getattr(module, "_share", None), "group", None)) is not None:
            return group
    raise ValueError(
        f"the experts of this {type(model).__name__} are not spread over ranks; load it with "
        'DistributedConfig(ep_size=..., ep_implementation="torch_ep"), or call torch_ep.parallelize'
    )
