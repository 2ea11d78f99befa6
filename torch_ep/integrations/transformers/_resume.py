"""Lets the Trainer of transformers 5.27 take a model that is sharded already, and resume it.

It has a mode for models that `from_pretrained` sharded, which wraps nothing and clips across meshes. That mode refuses
to write checkpoints that can be resumed, so these go through transformers' functions for distributed checkpoints.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.optim import Optimizer
from transformers import Trainer
from transformers.trainer import SCHEDULER_NAME, _is_peft_model

from torch_ep._compat.patches import wrap
from torch_ep.integrations.transformers._spread import reshard

_MODEL, _OPTIMIZER = "sharded_model", "sharded_optimizer"  # folders in a checkpoint


@contextlib.contextmanager
def starting_on_sharded(trainer: Any, model: Any, options: Any) -> Iterator[None]:
    """Around `Trainer.__init__`."""
    model._is_distributed_loading_by_transformers = trainer._resumes_shards = True
    with mock.patch.object(options, "save_only_model", True):
        yield


def install() -> None:
    for name, method in {
        "save_model": _save_model,
        "_load_from_checkpoint": _load_model,
        "_load_best_model": _load_best_model,
        "_save_optimizer_and_scheduler": _save_optimizer,
        "_load_optimizer_and_scheduler": _load_optimizer,
        "_defer_fsdp_gradient_reduction": _micro_batch,
    }.items():
        wrap(Trainer, name, _if_sharded(method))


def _if_sharded(method: Any) -> Any:
    def choose(stock: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(trainer, "_resumes_shards", False):
            return method(stock, trainer, *args, **kwargs)
        return stock(trainer, *args, **kwargs)

    return choose


def _micro_batch(stock: Any, trainer: Any) -> Any:
    """After `parallelize` each micro-batch is reduced at once, so that no rank keeps whole gradients."""
    by_transformers = getattr(trainer.model.config, "distributed_config", None) is not None
    return stock(trainer) if by_transformers else contextlib.nullcontext()


def _save_model(stock: Any, trainer: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
    """The usual files are in the hub's layout, which only `from_pretrained` can undo. Adapters load from theirs."""
    from transformers.distributed import _save_model_checkpoint_distributed

    stock(trainer, output_dir, _internal_call)
    is_read_back = trainer.args.load_best_model_at_end or not trainer.args.save_only_model
    if _internal_call and is_read_back and not _is_peft_model(trainer.model):
        with trainer.model.register_state_dict_post_hook(_copy_tied):
            _save_model_checkpoint_distributed(trainer.model, str(Path(output_dir or trainer.args.output_dir, _MODEL)))


def _copy_tied(model: nn.Module, state: dict[str, Any], *_: Any) -> None:
    """safetensors refuses tensors that share memory, and loading wants each of their names."""
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    for name in tied & state.keys():
        state[name] = state[name].clone()


def _load_model(stock: Any, trainer: Any, checkpoint: str, model: Any = None) -> None:
    from transformers.distributed import _load_model_checkpoint_distributed

    reshard(trainer.model)
    if _is_peft_model(trainer.model):
        stock(trainer, checkpoint, model)
    else:
        _load_model_checkpoint_distributed(trainer.model, _folder(checkpoint, _MODEL))


def _load_best_model(stock: Any, trainer: Any) -> None:
    trainer._load_from_checkpoint(trainer.state.best_model_checkpoint)


def _save_optimizer(stock: Any, trainer: Any, checkpoint: str) -> None:
    from transformers.distributed import save_optimizer_distributed

    with _without_empty_groups(trainer.optimizer.optimizer) as optimizer:
        save_optimizer_distributed(trainer.model, optimizer, str(Path(checkpoint, _OPTIMIZER)))
    if trainer.args.should_save:
        torch.save(trainer.lr_scheduler.state_dict(), Path(checkpoint, SCHEDULER_NAME))


def _load_optimizer(stock: Any, trainer: Any, checkpoint: str | None) -> None:
    from transformers.distributed import load_optimizer_distributed

    if checkpoint is not None:
        with _without_empty_groups(trainer.optimizer.optimizer) as optimizer:
            load_optimizer_distributed(trainer.model, optimizer, _folder(checkpoint, _OPTIMIZER))
        trainer.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))


@contextlib.contextmanager
def _without_empty_groups(optimizer: Optimizer) -> Iterator[Optimizer]:
    """torch cannot load a flat state into an empty group, and with adapters the group without weight decay is one."""
    empty = {index: group for index, group in enumerate(optimizer.param_groups) if not group["params"]}
    optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
    try:
        yield optimizer
    finally:
        for index, group in empty.items():
            optimizer.param_groups.insert(index, group)


def _folder(checkpoint: str, name: str) -> str:
    if not Path(checkpoint, name).is_dir():
        raise ValueError(
            f"{checkpoint} has no {name}, so it cannot be resumed: it was written with save_only_model=True, or from "
            "a model that was not sharded; load it with from_pretrained, and train without resume_from_checkpoint"
        )
    return str(Path(checkpoint, name))
