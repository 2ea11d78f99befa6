"""`DistributedConfig(ep_implementation="torch_ep")`, from a checkpoint on disk to the saved model."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ep
from tests.integrations._models import (
    VOCABULARY,
    E,
    H,
    I,
    K,
    assert_matches_eager,
    backward,
    build,
    experts_of,
    fused,
    greedy,
    load,
    load_sharded,
    newest,
    register,
    tokens,
    transformers,
)
from tests.training import _model as m
from torch_ep.integrations.transformers import group_of

pytestmark = newest

CHECKPOINTS = {
    "apart, one file": ("qwen3_moe", {}),
    "apart, shards": ("mixtral", {"max_shard_size": "200KB"}),
    "fused, one file": ("granitemoe", {}),
    "fused, shards": ("qwen3_moe", {"max_shard_size": "200KB", "save_original_format": False}),
}
# Granite's default leaves attention unscaled. Three steps then part stock's own float16 losses from float32's by 5%.
STEADY = {"granitemoe": {"attention_multiplier": 1 / 16}}
# On the GPU, float16 rounds finely enough for a tiny model to choose the experts and the tokens that float32 does.
DTYPES, TOLERANCES = {"cpu": torch.float32, "cuda": torch.float16}, {"cpu": 1e-5, "cuda": 5e-3}


class MostExperts(TorchDispatchMode):
    """The most experts in any stack of matrices that is allocated. A view of a mapped file is not."""

    def __init__(self, matrix=H * I):
        super().__init__()
        self.most, self.matrix = 0, matrix

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        stack = type(result) is torch.Tensor and result.dim() == 3 and result.shape[1:].numel() >= self.matrix
        if stack and not result.is_meta and not function.is_view:
            self.most = max(self.most, result.shape[0])
        return result


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    targets = {
        "target_modules": ["q_proj", "o_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    return get_peft_model(model, LoraConfig(r=4, lora_alpha=16, **targets))


def losses_of(model, batches, lr=0.1):
    """Of three steps, and of the model that they leave."""
    optimizer = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=lr)
    losses = []
    for step in range(4):
        losses.append(torch.stack([model(input_ids=ids, labels=ids).loss for ids in batches]))
        if step < 3:
            losses[-1].mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(losses).detach().cpu()


def whole_job(rank, device, folder, sizes, dtype):
    tolerance = TOLERANCES["cpu" if dtype == torch.float32 else "cuda"]
    own = rank // sizes.get("tp_size", 1)
    batches = [tokens(each, device) for each in range(sizes.get("fsdp_size", 1))]
    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), MostExperts() as loading:
        model = load_sharded(folder / "base", dtype, **sizes)
    assert loading.most <= E // sizes["ep_size"]
    assert all(len(each.to_local()) <= E // sizes["ep_size"] for each in experts_of(model)[0].parameters())
    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), MostExperts() as loading:
        stock = load(folder / "base", torch.float64, experts_implementation="eager").to(device, torch.float32)
    assert loading.most == E

    with group_of(model) as group:
        # Ranks that do not share a batch stop at different steps.
        assert torch.equal(greedy(model, batches[own], 3 + 2 * own), greedy(stock, batches[own], 3 + 2 * own))
        assert group.expert_load.sum() > 0
        assert group._config.intermediate == I

        model, stock = with_lora(model), with_lora(stock)
        from peft import get_peft_model_state_dict, set_peft_model_state_dict

        set_peft_model_state_dict(model, get_peft_model_state_dict(stock))
        expected = losses_of(stock, batches)
        assert (expected[0] - expected[-1]).min() > 0.2
        torch.testing.assert_close(losses_of(model, [batches[own]])[:, 0], expected[:, own], rtol=tolerance, atol=0)

        model.save_pretrained(folder / "adapter", is_main_process=rank == 0)
        model.merge_and_unload().save_pretrained(folder / "merged")

    from peft import PeftModel

    adapted = PeftModel.from_pretrained(load(folder / "base"), folder / "adapter")
    merged, report = load(folder / "merged", output_loading_info=True)
    assert not any(report.values())
    for plain in adapted, merged:
        loss = plain.to(device)(input_ids=batches[own], labels=batches[own]).loss.cpu()
        torch.testing.assert_close(loss, expected[-1, own], rtol=tolerance, atol=0)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("device", m.DEVICES)
def test_load_generate_adapt_and_save(ranks, tmp_path, device, checkpoint):
    family, options = CHECKPOINTS[checkpoint]
    build(family, **STEADY.get(family, {})).save_pretrained(tmp_path / "base", **options)
    assert (len(list(tmp_path.glob("base/*.safetensors"))) > 1) == ("shards" in checkpoint)
    ranks(whole_job, 2, device, tmp_path, {"fsdp_size": 2, "ep_size": 2}, DTYPES[device], device=device)


@pytest.mark.parametrize("device", m.DEVICES)
def test_the_same_under_tensor_parallelism(ranks, tmp_path, device):
    build("qwen3_moe").save_pretrained(tmp_path / "base")
    ranks(whole_job, 2, device, tmp_path, {"tp_size": 2, "ep_size": 2}, DTYPES[device], device=device)


def full_gradients(rank, folder, family, sizes):
    model = load_sharded(folder / family, **sizes)
    batches = dist.get_world_size() // sizes.get("tp_size", 1)
    with group_of(model):
        assert_matches_eager(
            model,
            load(folder / family, experts_implementation="eager"),
            "cpu",
            rank // sizes.get("tp_size", 1),
            batches,
        )
        assert None not in fused(model)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "nemotron_h", "llama4_text"])
def test_gradients_are_one_processes(ranks, tmp_path, family):
    build(family).save_pretrained(tmp_path / family)
    ranks(full_gradients, 2, tmp_path, family, {"fsdp_size": 2, "ep_size": 2})


def four_ranks(rank, folder):
    for sizes in {"fsdp_size": 2, "tp_size": 2, "ep_size": 4}, {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2}:
        full_gradients(rank, folder, "base", sizes)
    whole_job(rank, "cpu", folder, {"fsdp_size": 2, "tp_size": 2, "ep_size": 2}, torch.float32)


@pytest.mark.exhaustive
def test_fsdp_tensor_parallelism_and_copies_of_the_experts_together(ranks, tmp_path):
    build("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path / "base")
    ranks(four_ranks, 4, tmp_path)


def long_inputs(rank, folder):
    stock = load(folder)
    for sizes, room in ({"fsdp_size": 2}, 320), ({"tp_size": 2}, 160):
        length = 300 if rank or "tp_size" in sizes else 3
        ids = torch.randint(VOCABULARY, (1, length), generator=torch.Generator().manual_seed(0))
        register(headroom=5, spare_experts=1, timeout=77)
        plan = transformers.distributed.DistributedConfig(**sizes, ep_size=2, ep_implementation="torch_ep")
        model = load(folder, distributed_config=plan)
        with group_of(model) as group, torch.no_grad():
            torch.testing.assert_close(model(ids).logits, stock(ids).logits)
            assert (group._config.max_tokens, group._config.timeout, experts_of(model)[0].headroom) == (room, 77, 5)
            assert group._config.spare_experts == 1


def test_the_workspace_follows_the_inputs_and_registers_settings_apply(ranks, tmp_path):
    build("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    ranks(long_inputs, 2, tmp_path)


def faults(rank, folder):
    ids, short = tokens(rank, "cpu"), tokens(0, "cpu")
    model = load_sharded(folder, max_tokens=tokens(1, "cpu").numel() - 1)
    before = m.weights(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with group_of(model) as group:
        backward(model, ids)
        with pytest.raises(torch_ep.Error, match="rank 1"):
            optimizer.step()
        group.reset()
        torch.testing.assert_close(m.weights(model), before, rtol=0, atol=0)

        with pytest.raises(torch_ep.Error, match="rank 1"):
            greedy(model, ids)
        group.reset()
        assert torch.equal(greedy(model, short), greedy(load(folder), short))

    model = load_sharded(folder, tp_size=2, ep_size=2, tp_plan={})  # FSDP would miss the skipped layers first
    with group_of(model) as group, torch.no_grad():
        experts = experts_of(model)[rank]
        with pytest.raises(torch_ep.OutOfStepError, match=r"layers\.\d\.mlp\.experts.*layers\.\d\.mlp\.experts"):
            experts(torch.ones(2, H), torch.zeros(2, K, dtype=torch.int64), torch.ones(2, K))
            group.check()
        group.reset()


def test_faults_are_raised_on_every_rank_and_undone(ranks, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    ranks(faults, 2, tmp_path)
