"""transformers' `Trainer`, and its subclasses, on a model whose experts are spread."""

import functools
import inspect
from typing import Any
from unittest import mock

import torch.distributed as dist
from transformers import PreTrainedModel, Trainer, TrainingArguments

from torch_ep._compat.patches import wrap
from torch_ep._compat.transformers import SHARDS_EXPERTS
from torch_ep.integrations.transformers import _layout, _resume, _spread

_FSDP_SETTING = 'fsdp=True, fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}'


def install() -> None:
    wrap(Trainer, "__init__", _start)
    wrap(Trainer, "call_model_init", _refuse_model_init)
    for method in "create_optimizer", "_save_checkpoint", "_load_best_model":
        wrap(Trainer, method, _on_shards)
    wrap(Trainer, "_save_checkpoint", _in_own_layout)
    if SHARDS_EXPERTS:
        _resume.install()


def _start(stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(stock).bind(trainer, *args, **kwargs)
    model: Any = given.arguments.get("model")
    spread = None if model is None else _spread.spread_of(model)
    if spread is None:
        return stock(trainer, *args, **kwargs)
    options = given.arguments["args"] = given.arguments.get("args") or TrainingArguments()
    models = _spread.pretrained_models(model)
    _check(options, spread, by_transformers=getattr(models[0].config, "distributed_config", None) is not None)
    if options.fsdp:  # accelerate finds the model sharded, and leaves it so.
        return stock(*given.args, **given.kwargs)
    with _resume.starting_on_sharded(trainer, models[0], options):
        return stock(*given.args, **given.kwargs)


def _check(options: Any, spread: _spread.Spread, by_transformers: bool) -> None:
    names, ranks = spread.mesh.mesh_dim_names or (), spread.mesh.size()
    if ranks != dist.get_world_size() or not (by_transformers or set(names) <= {"replicate", "shard", "ep"}):
        raise ValueError(
            f"Trainer gives each of the job's {dist.get_world_size()} ranks its own batches, but the model is on "
            f'{spread.mesh}; pass parallelize a mesh of all ranks, with dimensions from "replicate", "shard" and "ep"'
        )
    if options.world_size != ranks:
        raise ValueError(
            f"Trainer sees {options.world_size} process(es), but the model is on {ranks} ranks; start the job with "
            "torchrun, and on CPUs pass use_cpu=True"
        )
    if not (by_transformers or spread.fsdp or spread.group.world_size == ranks):
        raise ValueError("Trainer would not average the copies of each expert; leave parallelize's fsdp at True")
    cure = "leave fsdp and deepspeed unset" if SHARDS_EXPERTS else f"pass {_FSDP_SETTING}, or upgrade transformers"
    if options.fsdp or options.deepspeed or not SHARDS_EXPERTS:
        config = options.fsdp_config or {}
        leaves_it = (
            options.fsdp and config.get("version") == 2 and config.get("state_dict_type") == "SHARDED_STATE_DICT"
        )
        if by_transformers or not spread.fsdp or not leaves_it:
            raise ValueError(f"the model is sharded already, and these TrainingArguments would wrap it again; {cure}")


def _on_shards(stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """After an evaluation, these would take FSDP's gathered copies for the parameters."""
    if trainer.model is not None and _spread.spread_of(trainer.model) is not None:
        _spread.reshard(trainer.model)
    return stock(trainer, *args, **kwargs)


def _in_own_layout(stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """For a model that is whole. The Trainer would write the hub's layout, and then resume without the experts."""
    model = trainer.model
    if not isinstance(model, PreTrainedModel) or not _layout.is_requested(model.config) or _spread.spread_of(model):
        return stock(trainer, *args, **kwargs)
    save = functools.partial(model.save_pretrained, save_original_format=False)
    with mock.patch.object(model, "save_pretrained", save):
        return stock(trainer, *args, **kwargs)


def _refuse_model_init(stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    model = stock(trainer, *args, **kwargs)
    if _spread.spread_of(model) is not None:
        raise ValueError("Trainer must see a model whose experts are spread when it starts; pass model, not model_init")
    return model
