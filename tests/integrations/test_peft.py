"""PEFT's LoRA on one rank, and before and after `parallelize`, against the same on stock experts."""

import copy
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

from tests.integrations._models import (
    SameRouting,
    backward,
    build,
    experts_of,
    gradients,
    greedy,
    load,
    load_sharded,
    newest,
    register,
    save_tokenizer,
    spread,
    tokens,
)
from tests.integrations.test_quantized import write
from tests.integrations.test_sharded import losses_of
from tests.training import _model as m
from torch_ep.integrations.transformers import _layout, group_of

peft = pytest.importorskip("peft")

MATRICES = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TARGETS = {
    "all-linear": ("qwen3_moe", {"target_modules": "all-linear"}),
    "module names": ("deepseek_v3", {"target_modules": ["o_proj", "gate_proj", "up_proj", "down_proj"]}),
    "transposed parameters": ("gpt_oss", MATRICES),
    "llama 4": ("llama4_text", MATRICES),
    "biases": ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj_bias", "down_proj"]}),
    "too wide to fuse": (
        "gpt_oss",
        MATRICES | {"rank_pattern": {"down_proj": 129}, "alpha_pattern": {"down_proj": 99}},
    ),
}
QUANTISED = {"fp8": {"target_modules": "all-linear"}, "mxfp4": MATRICES | {"target_modules": "all-linear"}}


def adapted(model, targets, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, **copy.deepcopy(targets), **options))


def like_stock(rank, folder, name, when, shape):
    register()
    family, targets = TARGETS[name]
    batches = [tokens(each, "cpu") for each in range(1 if when == "alone" else 2)]
    ids, stock = batches[rank], adapted(build(family), targets)
    assert any(".experts." in key for key in peft.get_peft_model_state_dict(stock))

    model = build(family, "torch_ep" if when == "alone" else "eager")
    if when == "after":
        spread(model, "cpu", shape)
        with torch.no_grad():
            model(ids)  # which leaves some parameters gathered
        torch.manual_seed(rank)  # The first rank's adapter is the one that counts.
        model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=16, **copy.deepcopy(targets)))
    else:
        model = adapted(model, targets)
        if when == "before":
            spread(model, "cpu", shape)
    expected = losses_of(stock, batches)[:, rank]
    assert expected[0] - expected[-1] > 0.1
    torch.testing.assert_close(losses_of(model, [ids])[:, 0], expected, rtol=1e-5, atol=0)
    options = {"input_ids": ids, "max_new_tokens": 3, "do_sample": False, "use_cache": True}
    assert torch.equal(model.generate(**options), stock.generate(**options))

    def assert_loss(model, step):
        with torch.no_grad():
            torch.testing.assert_close(model(input_ids=ids, labels=ids).loss, expected[step], rtol=1e-5, atol=0)

    with model.disable_adapter():
        assert_loss(model, 0)
    model.save_pretrained(folder / "adapter", is_main_process=rank == 0)
    model.merge_adapter()
    assert_loss(model, -1)
    model.unmerge_adapter()
    assert_loss(model, -1)
    model.merge_and_unload(safe_merge=True).save_pretrained(folder / "merged")
    assert_loss(load(folder / "merged", **{"swiglu_limit": 1.5} if family == "gpt_oss" else {}), -1)
    assert_loss(peft.PeftModel.from_pretrained(build(family), folder / "adapter"), -1)
    if when == "after":
        spread(fresh := build(family), "cpu", shape)
        assert_loss(peft.PeftModel.from_pretrained(fresh, folder / "adapter"), -1)


@pytest.mark.parametrize("name", ["all-linear", "biases", "llama 4"])
def test_one_rank(tmp_path, name):
    like_stock(0, tmp_path, name, "alone", None)


@pytest.mark.parametrize(("name", "when"), list(zip(TARGETS, ["after", "before"] * 3, strict=True)))
def test_two_ranks(ranks, tmp_path, name, when):
    ranks(like_stock, 2, tmp_path, name, when, (1, 1, 2))


@pytest.mark.parametrize("when", ["before", "after"])
def test_experts_under_fsdp(ranks, tmp_path, when):
    ranks(like_stock, 2, tmp_path, "all-linear", when, (1, 2, 1))


def unloaded_from_fsdps_root(rank, folder):
    register()
    ids, targets = tokens(rank, "cpu"), {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["gate"]}
    model, stock = (adapted(build("mixtral", num_hidden_layers=1), targets, init_lora_weights=False) for _ in range(2))
    with spread(model, "cpu"):
        assert torch.equal(greedy(model, ids, 2), greedy(stock, ids, 2))
        assert all(hasattr(each, "placements") for each in model.parameters())
        with torch.no_grad():
            model(ids)  # which leaves the head gathered
        model, stock = model.merge_and_unload(), stock.merge_and_unload()
        assert torch.equal(greedy(model, ids, 2 + rank), greedy(stock, ids, 2 + rank))
        model.save_pretrained(folder)
        torch.testing.assert_close(load(folder).state_dict(), stock.state_dict())
        with pytest.raises(ValueError, match="save it and load it again to train it"):
            model.requires_grad_()(ids)


def test_a_model_that_was_sharded_with_its_adapter_merges_after_a_forward_and_then_runs(ranks, tmp_path):
    ranks(unloaded_from_fsdps_root, 2, tmp_path)


def on_sharded(rank, folder, sizes):
    register()
    model = load_sharded(folder, **sizes) if sizes else load(folder)
    with group_of(model) if sizes else spread(model, "cpu"):
        for setting, value in {
            "modules_to_save": ["lm_head"],
            "trainable_token_indices": [3],
            "use_dora": True,
            "init_lora_weights": "pissa",
        }.items():
            with pytest.raises(ValueError, match=rf"{setting}.* needs whole weights.*then call torch_ep\.parallelize"):
                adapted(model, {"target_modules": ["q_proj"], setting: value})

        stock = load(folder)
        for each in model, stock:
            torch.manual_seed(0)
            each.add_adapter(peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
        model.save_pretrained(folder / "adapter")
    expected = {f"base_model.model.{name}": each for name, each in stock.get_adapter_state_dict().items()}
    torch.testing.assert_close(load_file(folder / "adapter/adapter_model.safetensors"), expected)


@newest
@pytest.mark.parametrize("sizes", [None, {"fsdp_size": 2, "ep_size": 2}, {"tp_size": 2, "ep_size": 2}], ids=str)
def test_a_sharded_model_refuses_what_needs_whole_weights_and_saves_its_own_adapter(ranks, tmp_path, sizes):
    build("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    ranks(on_sharded, 2, tmp_path, sizes)


def leaves_the_merge(rank, folder):
    model, ids = load_sharded(folder, tp_size=2, ep_size=2), tokens(0, "cpu")
    with group_of(model), torch.no_grad():
        plain = model(ids).logits
        model = adapted(model, MATRICES | {"target_modules": ["q_proj"]}, init_lora_weights=False)
        wanted = model(ids).logits
        assert not torch.allclose(wanted, plain, atol=1e-3)
        model.merge_adapter()
        with model.disable_adapter():
            torch.testing.assert_close(model(ids).logits, plain)
        model.merge_adapter()
        model.set_adapter("default")
        torch.testing.assert_close(model(ids).logits, wanted)


@newest
def test_a_merged_adapter_can_be_disabled_or_chosen_again_under_tensor_parallelism(ranks, tmp_path):
    build("qwen3_moe", num_hidden_layers=1).save_pretrained(tmp_path)
    ranks(leaves_the_merge, 2, tmp_path)


def merges_under_plain_fsdp(rank):
    register()
    ids, targets = tokens(0, "cpu"), {"target_modules": ["v_proj"]}
    model = adapted(build("mixtral", num_hidden_layers=1), targets, init_lora_weights=False)
    wanted = model(ids).logits
    fully_shard(model, mesh=m.mesh_of("cpu", (2,), ("shard",)))
    model.merge_adapter()
    torch.testing.assert_close(model(ids).logits, wanted)


def test_a_sharded_model_that_does_not_use_torch_ep_still_merges(ranks):
    ranks(merges_under_plain_fsdp, 2)


def quantised_saves_its_adapter(rank, folder):
    model = load_sharded(folder / "quantised")
    with group_of(model):
        model.add_adapter(peft.LoraConfig(r=4, **copy.deepcopy(MATRICES)))
        model.save_pretrained(folder / "adapter")
    assert ["lora_" in name for name in load_file(folder / "adapter/adapter_model.safetensors")] == [True] * 4


@newest
def test_a_quantised_model_saves_its_own_adapter(ranks, tmp_path):
    write(tmp_path, "mxfp4", num_hidden_layers=1)
    ranks(quantised_saves_its_adapter, 2, tmp_path)


class Watch(TorchDispatchMode):
    """Notes the adapters that `mega_moe` gets, and the shapes that other ops write."""

    def __init__(self):
        super().__init__()
        self.ranks, self.written = [], set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if op is torch.ops.ep.mega_moe.default:
            given = dict(zip((each.name for each in op._schema.arguments), args, strict=False))
            factors = given.get("gate_up_lora_a"), given.get("down_lora_a")
            self.ranks.append(tuple(0 if a is None else a.shape[1] for a in factors))
        elif not op.is_view:
            self.written |= {each.shape for each in (out if isinstance(out, tuple) else [out]) if torch.is_tensor(each)}
        return out


def assert_same_step(model, stock, tolerance=1e-5):
    """Returns a `Watch` of the first model's."""
    ids = tokens(0, "cpu")
    with SameRouting() as routing:
        (expected := stock(input_ids=ids, labels=ids).loss).backward()
    with SameRouting(routing.choices), Watch() as watch:
        (loss := model(input_ids=ids, labels=ids).loss).backward()
    assert abs(loss - expected) <= tolerance * expected
    ours, theirs = (
        {name: p.grad for name, p in each.named_parameters() if p.grad is not None} for each in (model, stock)
    )
    assert ours.keys() == theirs.keys() and any(".experts." in name for name in ours)
    for name, want in theirs.items():
        assert (ours[name] - want).norm() <= 10 * tolerance * want.norm(), name
    return watch


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_active_adapters_are_fused_as_one_and_no_matrix_is_formed(family):
    register()
    models = [adapted(build(family, each), MATRICES, init_lora_weights=False) for each in ("torch_ep", "eager")]
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("second", peft.LoraConfig(r=3, use_rslora=True, init_lora_weights=False, **MATRICES))
    watch = assert_same_step(*models)
    assert watch.ranks == [(4, 4)] * 2
    matrices = [each for experts in experts_of(models[0].get_base_model()) for each in experts.parameters(False)]
    assert not watch.written & {shape for each in matrices if each.dim() == 3 for shape in (each.shape, each.mT.shape)}
    for model in models:
        model.zero_grad()
        model.base_model.set_adapter(["default", "second"])
    assert assert_same_step(*models).ranks == [(7, 7)] * 2


def test_an_adapter_that_is_not_fused_says_so_once():
    register()
    family, targets = TARGETS["too wide to fuse"]
    models = [adapted(build(family, each), targets, init_lora_weights=False) for each in ("torch_ep", "eager")]
    _layout.announce.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert assert_same_step(*models).ranks == []
    assert sum("add up to more than 128" in str(each.message) for each in caught) == 1


def test_a_forward_that_drops_the_adapters_is_refused():
    register()
    model = adapted(build("qwen3_moe", "torch_ep"), MATRICES)
    experts_of(model)[0].forward = lambda hidden_states, *routing: hidden_states
    with pytest.raises(RuntimeError, match="ran without its adapters"):
        model(tokens(0, "cpu"))


def test_an_adapted_model_compiles_whole():
    register()
    model, ids = adapted(build("qwen3_moe", "torch_ep"), MATRICES, init_lora_weights=False), tokens(0, "cpu")
    trained = [each for each in model.parameters() if each.requires_grad]
    outputs = [each(ids).logits for each in (model, torch.compile(model, backend="aot_eager", fullgraph=True))]
    torch.testing.assert_close(*((each, torch.autograd.grad(each.square().sum(), trained)) for each in outputs))


@pytest.mark.parametrize("format", QUANTISED)
def test_quantised_experts_have_the_adapter_of_their_twin(tmp_path, format):
    register()
    write(tmp_path, format)

    def base(name):
        return load(tmp_path / name, experts_implementation="eager" if name == "twin" else "torch_ep")

    model, twin = (adapted(base(name), QUANTISED[format], init_lora_weights=False) for name in ("quantised", "twin"))
    # FP8 experts round their rows to 3 bits.
    assert set(assert_same_step(model, twin, 0.02 if format == "fp8" else 1e-5).ranks) <= {(4, 4), (8, 4)}
    for name, each in ("ours", model), ("theirs", twin):
        each.save_pretrained(tmp_path / name)
    files = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("ours", "theirs")]
    torch.testing.assert_close(*files, rtol=0, atol=0)

    ids = tokens(0, "cpu")
    logits = model(ids).logits
    loaded = peft.PeftModel.from_pretrained(base("quantised"), tmp_path / "theirs", low_cpu_mem_usage=True)
    assert torch.equal(loaded(ids).logits, logits)
    with model.disable_adapter():
        assert torch.equal(model(ids).logits, base("quantised")(ids).logits)
    for merge in model.merge_adapter, model.merge_and_unload:
        with pytest.raises(ValueError, match=r"is quantised.*nothing was merged"):
            merge()
    assert torch.equal(model(ids).logits, logits)
    assert model.unload().state_dict().keys() == base("quantised").state_dict().keys()


@pytest.mark.parametrize(("format", "module"), [("fp8", "o_proj"), ("mxfp4", "experts")])
def test_what_needs_floats_is_refused_on_quantised_layers_alone(tmp_path, format, module):
    register()
    write(tmp_path, format, num_hidden_layers=1)
    base = load(tmp_path / "quantised", experts_implementation="torch_ep")
    on_dense = [{"use_dora": True}, {"init_lora_weights": "pissa"}] if format == "fp8" else []
    for setting in {"modules_to_save": [module]}, *on_dense:
        with pytest.raises(ValueError, match=rf"{next(iter(setting))}.* needs the weights of .* are quantised"):
            adapted(base, {"target_modules": ["q_proj"]} | setting)

    ids, targets = tokens(0, "cpu"), {"target_modules": ["lm_head" if format == "fp8" else "q_proj"], "use_dora": True}
    model = adapted(base, targets, init_lora_weights=False)
    wanted = model(ids).logits
    torch.testing.assert_close(model.merge_and_unload()(ids).logits, wanted)


def test_no_adapter_is_merged_into_an_fp8_linear_layer(tmp_path):
    register()
    write(tmp_path, "fp8", num_hidden_layers=1)
    base = load(tmp_path / "quantised", experts_implementation="torch_ep")
    model, ids = adapted(base, {"target_modules": ["q_proj", "lm_head"]}, init_lora_weights=False), tokens(0, "cpu")
    logits = model(ids).logits
    with pytest.raises(ValueError, match=r"is quantised.*nothing was merged"):
        model.merge_and_unload()
    assert torch.equal(model(ids).logits, logits)


@pytest.mark.parametrize("device", m.DEVICES)
@pytest.mark.parametrize("checkpoint", ["quantised", "twin"])
def test_float32_adapters_on_a_bfloat16_model_are_as_accurate_as_on_stock_experts(tmp_path, device, checkpoint):
    register()
    write(tmp_path, "mxfp4")
    runs = [
        (checkpoint, "torch_ep", torch.bfloat16),
        ("twin", "eager", torch.bfloat16),
        ("twin", "eager", torch.float64),
    ]
    results, choices, values = [], None, None
    for name, implementation, dtype in runs:
        base = load(tmp_path / name, dtype, experts_implementation=implementation)
        model = adapted(base, MATRICES, init_lora_weights=False).to(device)
        values = values or peft.get_peft_model_state_dict(model)
        peft.set_peft_model_state_dict(model, values)
        with SameRouting(choices) as routing:
            results.append({"logits": backward(model, tokens(0, device))} | gradients(model))
        choices = choices or routing.choices
    assert [each.dtype for each in results[0].values()] == [torch.bfloat16] + [torch.float32] * 8
    m.assert_as_close_as(*results, factor=2)


def fine_tune(rank, ranks, folder, format, routes):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from tests.integrations.test_trainer import ROWS, launched, settings

    register()
    losses = []
    for route in routes:
        with launched(rank, ranks):
            if route == "sharded":
                model = load_sharded(folder / "quantised")
            elif route == "twin":
                model = load(folder / "twin", experts_implementation="eager")
            else:
                model = load(folder / "quantised", experts_implementation="torch_ep")
                spread(model, "cpu", fsdp=False)
            options = {"learning_rate": 3e-3, "max_steps": 6, "eval_strategy": "no", "save_strategy": "no"}
            # The router's own loss is not a mean over ranks.
            options = SFTConfig(**settings(folder / "out", ranks) | options, router_aux_loss_coef=0.0)
            data = Dataset.from_list([{"input_ids": row} for row in ROWS[:8]])
            torch.manual_seed(0)
            targets = MATRICES | {"target_modules": ["q_proj"]}
            trainer = SFTTrainer(model, options, train_dataset=data, peft_config=peft.LoraConfig(r=4, **targets))
            trainer.train()
            trainer.save_model(str(folder / "out" / route))
            losses.append(torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
    return losses


@newest
@pytest.mark.parametrize(("format", "tolerance"), [("fp8", 0.06), ("mxfp4", 1e-4)])
def test_sft_trainer_on_two_ranks_follows_the_dequantised_twin(ranks, tmp_path, format, tolerance):
    """The tolerance is a share of what the twin learns."""
    pytest.importorskip("trl")
    write(tmp_path, format)
    for name in "quantised", "twin":
        save_tokenizer(tmp_path / name)
    (expected,), routes = fine_tune(0, 1, tmp_path, format, ["twin"]), ["sharded", "parallelize"]
    learnt = expected[0] - expected[-1]
    assert learnt > 0.1
    for losses in ranks(fine_tune, 2, 2, tmp_path, format, routes):
        assert (torch.stack(losses) - expected).abs().max() <= tolerance * learnt
    theirs, *ours = (load_file(tmp_path / "out" / each / "adapter_model.safetensors") for each in ["twin", *routes])
    for each in ours:
        assert each.keys() == theirs.keys()
        for name in (name for name in theirs if "experts" in name and "lora_B" in name):  # These began as zeros.
            assert (each[name] - theirs[name]).norm() <= 5 * tolerance * theirs[name].norm(), name
