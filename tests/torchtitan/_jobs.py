"""torchtitan's debug recipes, made small enough for the CPU, and what a test reads from a run of its Trainer."""

from tests.torchtitan import _cpu  # noqa: I001

import contextlib
import functools
import time
import types
from dataclasses import dataclass
from unittest import mock

import pytest
import spmd_types as spmd
import torch
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import ParallelismContext
from torchtitan.models.common.moe import TokenChoiceTopKRouter
from torchtitan.models.deepseek_v3 import flavors as deepseek
from torchtitan.models.qwen3 import flavors as qwen
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.qwen3 import qwen3_moe_debug

from torch_ep.integrations.torchtitan import with_torch_ep

TOKENS, PADDING = 32, 4
# Each has a recipe, the function that makes its layers, and the sizes that are cut down.
MODELS = {
    "deepseek": (
        deepseek_v3_debugmodel,
        (deepseek, "_build_dsv3_layers"),
        dict(n_layers=3, n_heads=2, kv_lora_rank=16, dense_hidden_dim=32, moe_hidden_dim=16),
    ),
    "qwen": (
        qwen3_moe_debug,
        (qwen, "_build_qwen3_moe_layers"),
        dict(n_layers=2, n_heads=2, n_kv_heads=2, num_experts=16, moe_hidden_dim=16),
    ),
}
DEGREES = {
    "ep": "expert_parallel_degree",
    "tp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
    "replicate": "data_parallel_replicate_degree",
}


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    encode = decode = get_vocab_size = None


class OneBatch(BaseDataLoader):
    """Each rank's own batch, over and over, so that the loss falls fast. It ends in padding."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        repeat: bool = True

    def __init__(self, config, *, dp_rank, **_):
        self.rank = dp_rank

    def __iter__(self):
        text = torch.randint(2048, (TOKENS + 1,), generator=torch.Generator().manual_seed(self.rank))
        places, real = torch.arange(TOKENS), TOKENS - PADDING
        while True:
            yield TokenizedTrainingMicrobatch(
                input=text[:-1].clone(),
                labels=text[1:].masked_fill(places >= real, -100),
                positions=places % real,
                padding_mask=places >= real,
                loss_token_counts=torch.tensor(real),
                routing_token_counts=torch.tensor([real]),
            )

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def recipe(model, folder="", sizes=None, **parallelism):
    make, (flavors, builder), small = MODELS[model]
    parallelism = ParallelismConfig(**{DEGREES.get(name, name): value for name, value in parallelism.items()})
    stock, sizes = getattr(flavors, builder), small | (sizes or {})
    # The type checker cannot reshape a single head.
    sizes |= {name: size * parallelism.tensor_parallel_degree for name, size in sizes.items() if "heads" in name}
    with mock.patch.object(flavors, builder, lambda **given: stock(**given | sizes)):
        config = make(TOKENS, parallelism=parallelism)
    config.model.local_compile_regions = []
    config.tokenizer, config.dataloader = NoTokenizer.Config(), OneBatch.Config()
    config.dump_folder = str(folder)
    config.debug.seed = 0
    config.training.steps = 3
    config.training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    return config


_last_meshes = {}


def _meshes(parallelism, *args, stock=ParallelismContext.from_config, **kwargs):
    """Like jobs share their meshes, and so DTensor's cache, whose filling is two thirds of a job's time."""
    key = repr(parallelism)
    if key not in _last_meshes:
        _last_meshes.clear()
        _clear_sharding_prop_cache()  # It would hand out the meshes of an earlier job, which FSDP refuses.
        _last_meshes[key] = stock(parallelism, *args, **kwargs)
    return _last_meshes[key]


@contextlib.contextmanager
def trainer_of(config):
    _cpu.patch_torch()
    with mock.patch.object(ParallelismContext, "from_config", _meshes):
        trainer = config.build()
    try:
        yield trainer
    finally:
        trainer.close()


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().clone()


def parameters(trainer):
    return {name: each for part in trainer.engine.model_parts for name, each in part.named_parameters()}


def modules(trainer, kind):
    return [each for part in trainer.engine.model_parts for each in part.modules() if isinstance(each, kind)]


def train(trainer):
    """The losses and norms that it logs, and this rank's shards of the first step's gradients."""
    seen = types.SimpleNamespace(losses=[], norms=[], gradients={})

    def log(step, loss, most, norm, **_):
        if not seen.losses:
            trained = {name: each for name, each in parameters(trainer).items() if each.requires_grad}
            seen.gradients = {name: local(each.grad) for name, each in trained.items()}
        seen.losses.append(loss)
        seen.norms.append(norm)

    trainer.metrics_processor.log = log
    with mock.patch("torchtitan.trainer.time", wraps=time, sleep=lambda seconds: None):
        trainer.train()
    return seen


def first_step_routes(trainer, choose):
    """In the first step, the routers take `choose(ids)` for the ids that they chose."""

    def select(stock, *args, **kwargs):
        ids = stock(*args, **kwargs)
        return ids if trainer.engine.num_completed_steps else choose(ids)

    for router in modules(trainer, TokenChoiceTopKRouter):
        router._select_experts = functools.partial(select, router._select_experts)


def beside_stock(config):
    """What `train` sees with and without torch_ep.

    Rounding turns a router's near ties, which changes a gradient by a tenth. So step 1 repeats stock's choices.
    """
    routes = []

    def record(ids):
        routes.append(ids)
        return ids

    fused = with_torch_ep(config)
    config.debug.spmd_typechecking = False
    with trainer_of(config) as trainer:
        first_step_routes(trainer, record)
        stock = train(trainer)
    with trainer_of(fused) as trainer:
        first_step_routes(trainer, lambda ids: _overwritten(ids, routes.pop(0)))
        seen = train(trainer)
        group = trainer.engine._dist_moe_runtime.group
        seen.rows, seen.group = int(group.expert_load.sum()), group._config
    return seen, stock


def _overwritten(ids, values):
    with spmd.no_typecheck():
        return ids.copy_(values)


def assert_close(seen, stock):
    """The two round to bfloat16 at different places."""
    assert seen.losses == pytest.approx(stock.losses, abs=2e-3)
    assert seen.norms == pytest.approx(stock.norms, rel=5e-3)
    assert seen.gradients.keys() == stock.gradients.keys()
    for name, expected in stock.gradients.items():
        assert (seen.gradients[name] - expected).norm() <= 0.02 * expected.norm(), name
