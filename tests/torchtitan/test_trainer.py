"""torchtitan's own Trainer, on CPU ranks."""

from tests.torchtitan import _jobs  # noqa: I001

from unittest import mock

import pytest
import torch
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.validator import Validator
from torchtitan.config.transform import LoRATransform, apply_transforms
from torchtitan.distributed import activation_remat as remat
from torchtitan.models.common.moe import MoE, RoutedExperts
from torchtitan.models.gpt_oss.flavors import _make_gptoss_experts_config

import torch_ep
from tests.emulator import emulated
from torch_ep.integrations.torchtitan import _experts, with_torch_ep

# DeepSeek's first layer is dense, so the first stage has no experts.
DENSE_STAGE = [["tok_embeddings", "layers.0"], ["layers.1", "layers.2", "norm", "lm_head"]]
PIPELINE = dict(ep=2, pp=2, num_pp_microbatches=2)
# The model, the number of ranks, and the parallelism.
JOBS = {
    "deepseek-ep": ("deepseek", 2, dict(ep=2)),
    "qwen-ep": ("qwen", 2, dict(ep=2)),
    "deepseek-hsdp": ("deepseek", 4, dict(ep=2, replicate=2)),
    "qwen-hsdp": ("qwen", 4, dict(ep=2, replicate=2)),
    "deepseek-tp": ("deepseek", 2, dict(ep=2, tp=2)),
    "qwen-tp": ("qwen", 2, dict(ep=2, tp=2, enable_sequence_parallel=False)),
    "deepseek-pp": ("deepseek", 4, PIPELINE),
    "qwen-pp": ("qwen", 4, PIPELINE),
}


def compare(rank, folder, model, parallelism):
    config = _jobs.recipe(model, folder, **parallelism)
    config.debug.spmd_typechecking = "tp" in parallelism
    return _jobs.beside_stock(config)


@pytest.mark.parametrize("job", JOBS)
def test_losses_norms_and_gradients_are_stocks(ranks, tmp_path, job):
    model, size, parallelism = JOBS[job]
    results = ranks(compare, size, tmp_path, model, parallelism)
    for seen, stock in results:
        _jobs.assert_close(seen, stock)
        assert seen.rows > 0
        assert seen.group.max_tokens == _jobs.TOKENS // parallelism.get("tp", 1)
        assert (seen.group.intermediate, seen.group.spare_experts) == (16, 2)
    assert max(stock.losses[0] - stock.losses[-1] for _, stock in results) > 0.1


def like_gpt_oss(config):
    for _, moe, _, _ in config.model.traverse(MoE.Config):
        sizes = dict(dim=256, hidden_dim=16, num_experts=moe.num_experts, top_k=moe.router.top_k)
        moe.routed_experts = _make_gptoss_experts_config(**sizes, layer_id=0, enable_ep=True)
        moe.routed_experts.activation_fn.swiglu_limit = 0.5  # which some rows reach
    return config


def with_frozen_experts(config):
    return apply_transforms(config, [LoRATransform(target_modules=["wo"])])


def accumulating(config):
    config.training.num_tokens_per_train_step = 4 * _jobs.TOKENS
    config.parallelism.fsdp_defer_gradient_reduction = True
    return config


def compare_changed(rank, folder, change):
    config = change(_jobs.recipe("qwen", folder, dict(n_layers=1), ep=2))
    config.training.steps = 2
    return _jobs.beside_stock(config)


@pytest.mark.parametrize("change", [like_gpt_oss, with_frozen_experts, accumulating])
def test_other_recipes_train_like_stock(ranks, tmp_path, change):
    for seen, stock in ranks(compare_changed, 2, tmp_path, change):
        _jobs.assert_close(seen, stock)


def compare_on_kernels(rank, folder):
    config = accumulating(_jobs.recipe("qwen", folder, dict(n_layers=1, moe_hidden_dim=64)))
    config.training.steps = 2
    with emulated(sms=12) as launched:
        return *_jobs.beside_stock(config), launched


@pytest.mark.exhaustive
def test_the_emulated_kernels_train_like_stock(ranks, tmp_path):
    [(seen, stock, launched)] = ranks(compare_on_kernels, 1, tmp_path)
    _jobs.assert_close(seen, stock)
    assert "ep_backward" in launched


def train_under_each_policy(rank, folder):
    policies = {
        "none": None,
        "all saved": remat.ActivationRematConfig(save_regions=["*"]),
        "default": remat.DefaultActivationRematConfig(),
        "full": remat.FullActivationRematConfig(),
    }
    results = {}
    for name, policy in policies.items():
        config = _jobs.recipe("qwen", folder, dict(n_layers=1), ep=2)
        config.activation_remat, config.training.steps = policy, 1
        spy = mock.patch.object(_experts, "mega_moe", wraps=torch_ep.mega_moe)
        with _jobs.trainer_of(with_torch_ep(config)) as trainer, spy as calls:
            results[name] = _jobs.train(trainer).gradients, [call.kwargs["saved_rows"] for call in calls.mock_calls]
    return results


def test_checkpointing_never_repeats_the_op_and_frees_what_the_policy_recomputes(ranks, tmp_path):
    for results in ranks(train_under_each_policy, 2, tmp_path):
        saved_rows = {name: calls for name, (_, calls) in results.items()}
        assert saved_rows == {"none": [None], "all saved": [None], "default": [0], "full": [0]}
        for gradients, _ in results.values():
            torch.testing.assert_close(gradients, results["none"][0], rtol=0, atol=0)


def fail(rank, folder, in_validation, parallelism):
    """After one good step, the last rank's experts get ids that are out of range."""
    config = _jobs.recipe("deepseek", folder, **parallelism)
    if in_validation:
        config.validator = Validator.Config(steps=1, dataloader=_jobs.OneBatch.Config())
    weights = {}

    def snapshot():
        return {name: _jobs.local(each) for name, each in _jobs.parameters(trainer).items()}

    def spoil(module, args):
        return (*args[:2], args[2] + 100, *args[3:]) if weights else None

    with _jobs.trainer_of(with_torch_ep(config)) as trainer:
        trainer.metrics_processor.log = lambda *args, **kwargs: weights.update(snapshot())
        if rank == torch.distributed.get_world_size() - 1:
            _jobs.modules(trainer, RoutedExperts)[-1].register_forward_pre_hook(spoil)
        with pytest.raises(torch_ep.RoutingError) as raised:
            trainer.train()
        assert trainer.engine.num_completed_steps == 1
        if not in_validation:
            torch.testing.assert_close(snapshot(), weights, rtol=0, atol=0)
    return str(raised.value), "validate" in [frame.name for frame in raised.traceback]


@pytest.mark.parametrize(
    ("size", "in_validation", "parallelism"),
    [(4, False, PIPELINE | dict(pipeline_parallel_module_fqns_per_model_part=DENSE_STAGE)), (2, True, dict(ep=2))],
    ids=["a step of a pipeline", "validation"],
)
def test_a_fault_raises_on_every_rank_before_any_update(ranks, tmp_path, size, in_validation, parallelism):
    [(_, raised_in_validation)] = set(ranks(fail, size, tmp_path, in_validation, parallelism))
    assert raised_in_validation == in_validation


def resume(rank, folder):
    config = _jobs.recipe("qwen", folder, dict(n_layers=1), ep=2)
    config.checkpointer = CheckpointManager.Config(interval=2, keep_latest_k=0)
    fused = with_torch_ep(config)
    fused.checkpointer.load_step, fused.checkpointer.load_only = 2, True
    with _jobs.trainer_of(config) as trainer:
        stock = _jobs.train(trainer)
    with _jobs.trainer_of(fused) as trainer:
        return _jobs.train(trainer).losses, stock.losses


def test_a_stock_job_resumes_on_torch_ep(ranks, tmp_path):
    for losses, stock in ranks(resume, 2, tmp_path):
        assert losses == pytest.approx(stock[2:], abs=2e-3)


def replace_afterwards(rank, folder, field):
    stock = _jobs.recipe("qwen", folder, dict(n_layers=1), ep=2)
    config = with_torch_ep(stock)
    setattr(config, field, getattr(stock, field))
    with pytest.raises(ValueError, match="replaced after with_torch_ep"), _jobs.trainer_of(config):
        pass


@pytest.mark.parametrize("field", ["optim", "model"])
def test_a_part_that_is_replaced_afterwards_is_refused(ranks, tmp_path, field):
    ranks(replace_afterwards, 2, tmp_path, field)
