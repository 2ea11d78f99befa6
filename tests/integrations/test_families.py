"""Every experts class in the installed transformers, so that a new family cannot fall back unseen."""

import importlib
import inspect
import re
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.integrations._models import E, H, I, K, register, transformers
from torch_ep.training._kinds import configured_top_k

DECORATED = re.compile(r"^@use_experts_implementation.*\nclass (\w+)", re.MULTILINE)
SOURCES = {
    f"transformers.models.{path.parent.name}.{path.stem}": source
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if "@use_experts_implementation" in (source := path.read_text(encoding="utf-8"))
}
CLASSES = {name: modeling for modeling, source in SOURCES.items() for name in DECORATED.findall(source)}
# Those that run on grouped GEMMs. docs/transformers.md lists them.
UNFUSED = {"ErgoExperts", "Inkling2Experts", "Inkling2LoopExperts", "MuseSparkExperts"}
ARGUMENTS = {"intermediate_size": I, "layer_idx": 0}
# Sizes that a default config leaves open.
SIZES = {
    "num_experts": E,
    "num_local_experts": E,
    "n_routed_experts": E,
    "moe_intermediate_size": I,
    "num_experts_per_tok": K,
    "top_k_experts": K,
}


def configs(modeling):
    for cls in vars(modeling).values():
        if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedConfig) and cls.model_type:
            config = cls()
            yield from (getattr(config, name) for name in cls.sub_configs if getattr(config, name, None) is not None)
            yield config


def tiny(name):
    """The module as its family's default config makes it, but with small tensors."""
    modeling = importlib.import_module(CLASSES[name])
    cls = getattr(modeling, name)
    more = {key: value for key, value in ARGUMENTS.items() if key in inspect.signature(cls).parameters}
    for config in configs(modeling):
        vars(config).update({key: size for key, size in SIZES.items() if vars(config).get(key, 0) is None})
        try:
            with torch.device("meta"):
                module = cls(config, **more)
            break
        except (AttributeError, TypeError):  # It is the config of another part of the model.
            continue
    rows = (1 + module.has_gate) * I
    shapes = {"up_proj": (E, rows, H), "down_proj": (E, H, I), "up_proj_bias": (E, rows), "down_proj_bias": (E, H)}
    for key, old in list(module.named_parameters()):
        shape = shapes.get(key.removeprefix("gate_"), (E, H)[-old.dim() :])
        shape = (E, shape[2], shape[1]) if len(shape) == 3 and module.is_transposed else shape
        owner, _, leaf = key.rpartition(".")
        setattr(module.get_submodule(owner), leaf, nn.Parameter(torch.randn(shape) / 4))
    module.num_experts = E
    return module


@pytest.mark.parametrize("name", CLASSES)
def test_a_family_is_fused_and_matches_its_own_code(name):
    register()
    torch.manual_seed(0)
    module, x = tiny(name), torch.randn(9, H, requires_grad=True)
    weights, ids = torch.rand(9, E).topk(K)
    seen = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for module.config._experts_implementation in "eager", "torch_ep":
            y = module(x, ids, weights)
            seen.append([y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])])
    for eager, ours in zip(*seen, strict=True):
        assert (ours - eager).norm() <= 1e-5 * eager.norm()
    assert (module._finding.activation is None) == (name in UNFUSED)
    assert any(f"runs {name} on grouped GEMMs" in str(each.message) for each in caught) == (name in UNFUSED)
    assert configured_top_k(module, [module]) > 0


def test_the_search_finds_the_families():
    assert len(CLASSES) == sum(source.count("\n@use_experts_implementation") for source in SOURCES.values()) > 50
    assert {"MixtralExperts", "GptOssExperts", "NemotronHExperts"} <= set(CLASSES)
