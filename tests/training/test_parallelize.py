"""`parallelize` in eager mode, against one process."""

import contextlib
import copy
import functools
import gc
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import torch_ep
from tests.training import _model as m

MESHES = [(1, 1, 4), (1, 2, 2), (2, 1, 2)]


def train(rank, device, shape, names, settings, options):
    model = m.Model(**settings)
    original = copy.deepcopy(model)
    dtype = options["mp_policy"].param_dtype if "mp_policy" in options else None
    batches = functools.partial(batches_for, settings.get("experts", m.EXPERTS))
    with m.spread(model, device, shape, names, **options):
        m.assert_trains_like_one_process(model, original, device, batches, dtype)


def batches_for(experts, seed, device):
    return [(x, scores[:, :experts]) for x, scores in m.uneven_batches(seed, device)]


@pytest.mark.parametrize(
    ("shape", "checkpointing"), [*zip(MESHES, m.CHECKPOINTS, strict=True), m.exhaustive(MESHES[2], "full")], ids=str
)
@pytest.mark.parametrize("device", m.DEVICES)
def test_gradients_and_three_steps_match_one_process(ranks, device, shape, checkpointing):
    m.on_ranks(ranks, train, device, shape, m.NAMES, {"checkpointing": checkpointing}, {})


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        ((4,), ("ep",)),
        ((2, 2), ("ep", "shard")),
        ((2, 2), ("ep", "replicate")),
        ((2, 2, 1), m.NAMES),
    ],
    ids=str,
)
def test_dimensions_are_optional_and_in_any_order(ranks, shape, names):
    m.on_ranks(ranks, train, "cpu", shape, names, {"layers": 1}, {})


def test_more_shards_than_a_rank_has_experts(ranks):
    m.on_ranks(ranks, train, "cpu", (1, 2, 2), m.NAMES, {"layers": 1, "experts": 2}, {})


@pytest.mark.parametrize("shape", MESHES[:2], ids=str)
def test_mixed_precision_is_as_close_as_plain_bfloat16(ranks, shape):
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32), "saved_rows": 0}
    m.on_ranks(ranks, train, "cpu", shape, m.NAMES, {"layers": 1}, options)


def skewed_batches(seed, device):
    """Every token picks experts 0 and 1, and rank 0 has no tokens."""
    batches = m.uneven_batches(seed, device)
    batches[0] = m.batch(0, 0, device)
    return [(x, -torch.arange(4.0, device=device).expand(len(x), 4)) for x, _ in batches]


def idle_experts(rank, device, adamw):
    model = m.Model(layers=1, experts=4)
    original = copy.deepcopy(model)
    # A wide eps keeps Adam from turning the rounding noise of a gradient near zero into a whole step.
    optimizer = functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-2, **adamw)
    with m.spread(model, device, (1, 2, 2)):
        seen = m.assert_trains_like_one_process(model, original, device, skewed_batches, optimizer=optimizer)
    for name in "gate_up_proj", "down_proj":
        grad = seen[f"gradient of blocks.0.experts.{name}"]
        assert grad[:2].any()
        assert not grad[2:].any()


@pytest.mark.parametrize("adamw", [{"foreach": True}, {"fused": True}], ids=["foreach", "fused"])
@pytest.mark.parametrize("device", m.DEVICES)
def test_a_rank_without_rows_gets_zero_gradients_and_adamw_matches(ranks, device, adamw):
    m.on_ranks(ranks, idle_experts, device, adamw)


def held_after_each_model(rank, device, shape, names):
    mesh, held = m.mesh_of(device, shape, names), []
    for turn in range(3):
        # Torch frees no process group, so only the first model may make any.
        with mock.patch("torch.distributed.device_mesh.new_group", None) if turn else contextlib.nullcontext():
            model = m.Model(layers=1)
            group = m.spread(model, device, mesh=mesh)
        model(*m.batch(0, 4, device)).backward()
        m.sgd(model.parameters()).step()
        if turn == 1:
            group.close()
        del model, group
        gc.collect()
        dist.barrier()
        held.append([len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")])
    assert all(last <= first for first, last in zip(held[0], held[-1], strict=True)), held


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts in /proc")
@pytest.mark.parametrize("names", [("replicate", "ep"), ("shard", "ep"), ("ep", "tp")], ids=str)
def test_closed_and_dropped_models_leave_no_process_group_thread_or_socket(ranks, names):
    m.on_ranks(ranks, held_after_each_model, "cpu", (2, 2), names)


def fsdp1(rank, device):
    model = m.Model().to(device)
    original, experts = copy.deepcopy(model), [block.experts for block in model.blocks]
    with m.spread(model, device, (1, 1, 4), fsdp=False):
        assert not any(isinstance(module, FSDPModule) for module in model.modules())
        device_id = torch.empty(0, device=device).device
        wrapped = FullyShardedDataParallel(model, ignored_modules=experts, use_orig_params=True, device_id=device_id)
        with pytest.raises(ValueError, match="call parallelize before FullyShardedDataParallel"):
            m.spread(nn.ModuleList([FullyShardedDataParallel(nn.Linear(8, 8), device_id=device_id)]), device, (1, 1, 4))
        kinds = [[p for p in wrapped.parameters() if isinstance(p, DTensor) == split] for split in (False, True)]
        optimizer = m.sgd([{"params": kind} for kind in kinds])
        for step in range(3):
            with torch.autocast(device, enabled=device == "cuda", dtype=torch.bfloat16):
                loss = wrapped(*m.uneven_batches(step, device)[rank])
            loss.backward()
            with pytest.raises(ValueError, match="this norm would cover only one rank's"):
                torch_ep.clip_grad_norm_(wrapped.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        with FullyShardedDataParallel.summon_full_params(wrapped):
            ours = m.weights(model)
    twins = [m.OneProcess(original, dtype, device) for dtype in (m.DTYPES[device], torch.float64)]
    for twin in twins:
        m.three_steps(twin.model, lambda seed, twin=twin: twin(m.uneven_batches(seed, device)), micro_batches=1)
    m.assert_as_close_as(ours, *(m.weights(twin.model) for twin in twins))


@pytest.mark.parametrize("device", m.DEVICES)
def test_fsdp1_with_the_experts_ignored(ranks, device):
    m.on_ranks(ranks, fsdp1, device)


def from_meta(rank, device, shape):
    original = m.Model()
    with torch.device("meta"):
        model = m.Model()
    with m.spread(model, device, shape):
        assert all(parameter.is_meta for parameter in model.parameters())
        model.to_empty(device=device)
        model.blocks[0].experts.reset_parameters()
        drawn = m.whole(model.blocks[0].experts.down_proj)
        assert len(drawn.unique(dim=0)) == m.EXPERTS
        assert drawn.abs().max() <= m.INTERMEDIATE**-0.5
        set_model_state_dict(model, original.state_dict(), options=StateDictOptions(full_state_dict=True))
        m.assert_trains_like_one_process(model, original, device)


@pytest.mark.parametrize("shape", MESHES[:2], ids=str)
@pytest.mark.parametrize("device", m.DEVICES)
def test_a_model_on_the_meta_device(ranks, device, shape):
    m.on_ranks(ranks, from_meta, device, shape)


def layout(rank, device):
    model = m.Model(bias=True, saved_rows=5)
    model.blocks[1].experts.down_proj.requires_grad_(False)
    before = m.weights(model)
    model.config = SimpleNamespace(num_experts_per_tok=m.TOP_K)
    with m.spread(model, device, (1, 2, 2), top_k=None, headroom=4) as group:
        assert group.world_size == 2
        assert list(m.weights(model)) == list(before)
        torch.testing.assert_close(m.weights(model), before, rtol=0, atol=0)
        assert not model.blocks[1].experts.down_proj.requires_grad
        for block in model.blocks:
            assert all(isinstance(module, FSDPModule) for module in (model, block, block.experts))
            assert (block.experts.headroom, block.experts.saved_rows) == (4, 5)
        model(*m.batch(rank, 8, device)).backward()
        for parameter in model.parameters():
            assert parameter.to_local().numel() * m.RANKS == parameter.numel()
        return int(group.expert_load.sum())


def test_weights_keep_their_names_and_all_layers_share_the_group(ranks):
    assert sum(m.on_ranks(ranks, layout, "cpu")) == 2 * m.RANKS * 8 * m.TOP_K


def shared(rank, device):
    model = m.Model()
    model.blocks[1].experts = model.blocks[0].experts
    original = copy.deepcopy(model)
    with m.spread(model, device, (1, 2, 2)):
        m.assert_trains_like_one_process(model, original, device)


def test_blocks_that_share_one_experts_module(ranks):
    m.on_ranks(ranks, shared, "cpu")


def refusals(rank, device):
    mesh, model = m.mesh_of(device, (1, 1, 4)), m.Model()
    unequal = nn.ModuleList([torch_ep.nn.Experts(4, 8, 8), torch_ep.nn.Experts(8, 8, 8)])
    for error, message, change in [
        (TypeError, "mesh must be a DeviceMesh, got int", {"mesh": 4}),
        (ValueError, r'named "ep".* has \(\'shard\',\)', {"mesh": mesh["shard"]}),
        (ValueError, r"has \('stage', 'ep'\)", {"mesh": m.mesh_of(device, (2, 2), ("stage", "ep"))}),
        (ValueError, r"model \(Linear\) has no experts", {"model": nn.Linear(8, 8)}),
        (ValueError, r"0 has \(4, 8\), 1 has \(8, 8\)", {"model": unequal}),
        (ValueError, "num_experts.*6", {"model": m.Model(experts=6)}),
        (ValueError, "pass top_k", {"top_k": None}),
        (ValueError, "headroom must be from 0 to .*, got -1", {"headroom": -1}),
        (TypeError, "saved_rows must be an int, got 0.5", {"saved_rows": 0.5}),
        (TypeError, "model must be a torch.nn.Module, .* got list", {"model": [model]}),
        (ValueError, "fsdp=True does not support containers", {"model": model.blocks}),
        (TypeError, "mp_policy must be of type MixedPrecisionPolicy, got torch.bf", {"mp_policy": torch.bfloat16}),
        (TypeError, "mp_policy must be .* got None", {"mp_policy": None}),
        (TypeError, "param_dtype must be a torch.dtype", {"mp_policy": MixedPrecisionPolicy("bf16")}),
        (TypeError, "offload_policy must be .* got True", {"offload_policy": True}),
        (ValueError, "must divide the 4 ranks .* got 3", {"reshard_after_forward": 3}),
        (TypeError, "takes no module", {"module": model}),
        (TypeError, "takes mixed_precision", {"mixed_precision": None}),
        (ValueError, "reshard_after_forward .* fsdp is False", {"fsdp": False, "reshard_after_forward": True}),
    ]:
        with pytest.raises(error, match=message):
            torch_ep.parallelize(**{"model": model, "mesh": mesh, "max_tokens": 8, "top_k": 2, **change})
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
    with m.spread(model, device, (1, 1, 4)) as group:
        assert group.name == "ep0"  # No refusal left a group behind.
        with pytest.raises(ValueError, match=r"blocks\.0\.experts is sharded already"):
            m.spread(model, device, (1, 1, 4))


def test_refusals_name_the_reason_and_leave_the_model_alone(ranks):
    m.on_ranks(ranks, refusals, "cpu")
