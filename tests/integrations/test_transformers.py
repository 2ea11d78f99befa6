"""Tiny random Hugging Face models against their own eager experts."""

import gc
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter

import torch_ep
from tests.integrations._models import (
    FAMILIES,
    E,
    H,
    I,
    K,
    assert_matches_eager,
    backward,
    build,
    cast,
    experts_of,
    fused,
    gradients,
    register,
    spread,
    tokens,
    transformers,
)
from tests.training import _model as m
from torch_ep.integrations.transformers import _layout, group_of

GATES = {family: (torch_ep.SwiGLU(), False) for family in FAMILIES} | {
    "gpt_oss": (torch_ep.SwiGLU(1.702, 1.5, 1.0), True),
    "nemotron_h": (torch_ep.ReLU2(), False),
    "deepseek_v4": (torch_ep.SwiGLU(limit=1.5), False),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", m.DEVICES)
def test_one_rank(device, family):
    register()
    model = cast(build(family, "torch_ep"), device, m.DTYPES[device])
    assert_matches_eager(model, build(family), device)
    assert fused(model) == {GATES[family]}


def clamp_after_silu(experts, gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate).clamp(max=experts.limit) * up.clamp(-experts.limit, experts.limit)


def variant(name):
    if name in FAMILIES:
        return build(name)
    if name == "relu":
        return build("mixtral", hidden_act="relu")
    if name == "no gate":
        return build("nemotron_h", mlp_hidden_act="gelu")
    model = build("gpt_oss")
    for experts in experts_of(model):
        experts.__class__ = type("ClampedLate", (type(experts),), {"_apply_gate": clamp_after_silu})
    return model


def several_ranks(rank, device, name, shape):
    model, original = variant(name), variant(name)
    with spread(model, device, shape) as group:
        assert list(model.state_dict()) == list(original.state_dict())
        assert_matches_eager(model, original, device, rank, torch.distributed.get_world_size())
        group.check()
        assert fused(model) == {GATES.get(name)}
        return int(group.expert_load.sum()), len(experts_of(model))


@pytest.mark.parametrize("name", [*FAMILIES, "relu", "clamp after silu", "no gate"])
@pytest.mark.parametrize("device", m.DEVICES)
def test_two_ranks_with_different_batches(ranks, device, name):
    loads, layers = zip(*ranks(several_ranks, 2, device, name, (1, 1, 2), device=device), strict=True)
    assert sum(loads) == layers[0] * K * sum(tokens(rank, "cpu").numel() for rank in range(2))


@pytest.mark.parametrize("name", ["gpt_oss", "clamp after silu"])
def test_experts_under_fsdp(ranks, name):
    ranks(several_ranks, 2, "cpu", name, (1, 2, 1))


def checkpointed(rank, device, shape, selective, compiled):
    seen = []
    for plain in True, False:
        model = build("qwen3_moe")
        with spread(model, device, shape):
            if not plain:
                options = {"context_fn": m.SELECTIVE} if selective else {}
                model.gradient_checkpointing_enable({"use_reentrant": False, **options})
            if compiled and not plain:
                torch.compiler.reset()
                for layer in model.model.layers:
                    layer.compile(fullgraph=True, backend="aot_eager")
            # transformers 5.27 has its checkpoint inside the layer, where its attention sets a global variable.
            with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
                backward(model, tokens(rank, device))
            seen.append(gradients(model))
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize(
    ("selective", "compiled"), [(False, False), (True, False), pytest.param(False, True, marks=pytest.mark.exhaustive)]
)
def test_gradient_checkpointing_and_compiled_layers(ranks, selective, compiled):
    ranks(checkpointed, 2, "cpu", (1, 2, 1) if selective else (1, 1, 2), selective, compiled)


def unfused_without_rows(rank, device):
    experts = experts_of(variant("clamp after silu"))[0]
    with spread(experts, device, (1, 1, 2)):
        x = torch.randn(5, H, device=device, dtype=m.DTYPES[device], requires_grad=True)
        experts(x, torch.zeros(5, K, dtype=torch.int64, device=device), x[:, :K]).sum().backward()
        for grad in gradients(experts).values():
            assert grad[0].any()
            assert not grad[1:].any()
        assert len(gradients(experts)) == 4


@pytest.mark.parametrize("device", m.DEVICES)
def test_a_rank_without_rows_still_gets_gradients_from_the_modules_own_code(ranks, device):
    ranks(unfused_without_rows, 2, device, device=device)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, (torch_ep.GeGLU(), False)),
        ({"hidden_act": "gelu"}, None),  # 1e-4 away from the tanh form
        ({"hidden_act": "relu"}, None),
        ({"intermediate_size": 20}, None),
    ],
    ids=str,
)
def test_only_an_equal_activation_is_fused(changes, expected):
    register()
    model = build("mixtral", "torch_ep", **changes)
    _layout.announce.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches_eager(model, build("mixtral", **changes), "cpu")
    assert fused(model) == {expected}
    assert sum("runs MixtralExperts on grouped GEMMs" in str(each.message) for each in caught) == (expected is None)


def changed_activations(rank):
    register()
    ids = tokens(rank, "cpu")
    for family, name, value in (
        ("gpt_oss", "limit", 0.25),
        ("mixtral", "act_fn", torch.nn.GELU("tanh")),
        ("mixtral", "act_fn", torch.nn.ReLU()),
    ):
        ours, alone, eager = build(family), build(family, "torch_ep"), build(family)
        with spread(ours, "cpu", fsdp=False), torch.no_grad():
            if family == "gpt_oss":
                torch.compiler.reset()
                ours.model.layers[1].mlp.compile(fullgraph=True, backend="eager")
            before = [model(ids).logits for model in (ours, alone)]
            for model in ours, alone, eager:
                setattr(experts_of(model)[1], name, value)
            expected = eager(ids).logits
            assert not torch.allclose(before[0], expected, atol=1e-2)
            for model in ours, alone:
                torch.testing.assert_close(model(ids).logits, expected)


def test_a_later_change_of_activation_is_seen(ranks):
    ranks(changed_activations, 2)


def test_llama_4_switches_back_and_forth():
    register()
    model, ids = build("llama4_text"), tokens(0, "cpu")
    for implementation, calls in ("torch_ep", 2 * K), ("eager", 0):
        model.set_experts_implementation(implementation)
        with torch.profiler.profile() as profile, torch.no_grad():
            model(ids)
        assert sum(event.name == "ep::mega_moe" for event in profile.events()) == calls


def test_compiling_before_the_first_call_tells_layers_apart():
    register()
    models = [build("gpt_oss", each, num_hidden_layers=3) for each in ("torch_ep", "eager")]
    for model in models:
        experts_of(model)[1].limit = 0.5
    torch.compiler.reset()
    counter = CompileCounter()
    for layer in models[0].model.layers:
        layer.mlp.compile(fullgraph=True, backend=counter)
    ours, eager = (model(tokens(0, "cpu")).logits for model in models)
    torch.testing.assert_close(ours, eager)
    assert [experts._finding.activation.limit for experts in experts_of(models[0])] == [1.5, 0.5, 1.5]
    assert counter.frame_count == 2


def test_a_model_that_gc_freeze_hid_must_run_before_it_is_compiled_whole():
    register()
    ours, eager = (build("mixtral", each).model.layers[0].mlp for each in ("torch_ep", "eager"))
    x = torch.randn(1, 4, H)
    gc.freeze()
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    with pytest.raises(torch._dynamo.exc.Unsupported, match="must see this model run once before it is compiled"):
        compiled(x)
    ours(x)
    torch.testing.assert_close(compiled(x), eager(x))


def test_exporting_before_the_first_call():
    register()
    ours, eager = (build("mixtral", each).model.layers[0].mlp for each in ("torch_ep", "eager"))
    x = torch.randn(1, 4, H)
    program = torch.export.export(ours, (x,))
    assert "ep.mega_moe" in str(program)
    torch.testing.assert_close(program.module()(x), eager(x))


def add_scales(model):
    experts_of(model)[0].register_buffer("down_proj_scale_inv", torch.ones(E))


def narrow_weights(model):
    experts_of(model)[0].to(torch.float8_e4m3fn)


def add_plan(model):
    model.config.distributed_config = SimpleNamespace(enable_expert_parallel=True)


def mark_quantised(model):
    model.is_quantized, model.quantization_method = True, "mxfp4"


REFUSED = [
    (add_scales, "holds .*down_proj_scale_inv.* load the model dequantised"),
    (narrow_weights, r"holds gate_up_proj \(torch.float8_e4m3fn\)"),
    (add_plan, "Hugging Face's own expert plan"),
]


@pytest.mark.parametrize(("spoil", "reason"), REFUSED)
def test_refusals_on_one_device(spoil, reason):
    register()
    model = build("mixtral", "torch_ep")
    spoil(model)
    with pytest.raises(ValueError, match=reason):
        model(tokens(0, "cpu"))


def refusals(rank):
    for spoil, reason in *REFUSED, (mark_quantised, "quantised with mxfp4 for other kernels"):
        model = build("mixtral")
        spoil(model)
        with pytest.raises(ValueError, match=reason):
            spread(model, "cpu", (1, 1, 2))
        assert model.config._experts_implementation == "eager"
    with pytest.raises(ValueError, match="DbrxExperts does not support experts_implementation"):
        spread(dbrx(), "cpu")


def test_parallelize_refuses_them_too(ranks):
    ranks(refusals, 2)


def dbrx(**options):
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}
    config = transformers.DbrxConfig(
        d_model=H, n_heads=2, n_layers=1, vocab_size=8, attn_config=attention, ffn_config={"ffn_hidden_size": I}
    )
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def test_a_model_without_the_experts_interface_says_so():
    register()
    _layout.announce.cache_clear()
    with pytest.warns(UserWarning, match="leaves these experts to transformers' own code: DbrxExperts"):
        dbrx(experts_implementation="torch_ep")


def test_bad_arguments():
    for options in {"max_tokens": 0}, {"headroom": -1}, {"spare_experts": -1}, {"timeout": 0}:
        with pytest.raises(ValueError, match=next(iter(options))):
            register(**options)
    with pytest.raises(ValueError, match="not spread over ranks"):
        group_of(build("mixtral"))
