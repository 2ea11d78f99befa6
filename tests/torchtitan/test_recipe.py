"""What `with_torch_ep` does to a configuration, and what it refuses."""

from tests.torchtitan import _jobs  # noqa: I001

import json
import re
from pathlib import Path

import pytest
from torchtitan.config.transform import LoRATransform, apply_transforms
from torchtitan.models.common.activation import SiTUGLU
from torchtitan.models.common.moe import RoutedExperts

from torch_ep.integrations.torchtitan import with_torch_ep
from torch_ep.integrations.torchtitan._experts import FusedExperts


def experts_of(config):
    return [each for _, each, _, _ in config.model.traverse(RoutedExperts.Config)]


def test_it_returns_a_copy_that_torchtitan_can_log():
    stock = _jobs.recipe("deepseek")
    before = repr(stock)
    config = with_torch_ep(stock, headroom=4)
    assert [type(each) for each in experts_of(config)] == [FusedExperts.Config] * 2
    assert json.loads(json.dumps(config.to_dict(), default=str))["dist_moe_runtime"]["headroom"] == 4
    assert repr(stock) == before


def test_the_recipe_of_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "torchtitan.md").read_text()
    names = {}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    assert {type(each) for each in experts_of(names["deepseek"]())} == {FusedExperts.Config}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: setattr(config.training, "mixed_precision_param", "float32"), "got 'float32'"),
        (lambda config: setattr(experts_of(config)[1], "activation_fn", SiTUGLU.Config()), "layers.2.* no SiTUGLU"),
        (lambda config: setattr(experts_of(config)[0], "output_postprocess", config.model.norm), "output_postprocess"),
        (lambda config: setattr(experts_of(config)[0].token_dispatcher, "top_k", 1), "one .num_experts, dim, top_k."),
        (lambda config: apply_transforms(config, [LoRATransform()]), "w13 to be a plain GroupedLinear"),
        (lambda config: _jobs.recipe("deepseek", sizes=dict(moe_hidden_dim=12)), "multiples of 8, got 256 and 12"),
        (lambda config: _jobs.recipe("deepseek", sizes=dict(n_layers=1)), "has no RoutedExperts"),
        (with_torch_ep, "call it once"),
    ],
)
def test_what_it_cannot_run_is_refused(change, message):
    config = _jobs.recipe("deepseek")
    config = change(config) or config
    with pytest.raises(ValueError, match=message):
        with_torch_ep(config)


def test_adapters_that_are_added_afterwards_are_refused():
    config = with_torch_ep(_jobs.recipe("deepseek"))
    with pytest.raises(ValueError, match="plain GroupedLinear"):
        experts_of(apply_transforms(config, [LoRATransform()]))[0].build()
