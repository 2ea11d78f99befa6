"""Tiny random Hugging Face models against their own eager experts."""

import copy
import functools
import gc
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.distributed.fsdp import MixedPrecisionPolicy

import torch_ep
from tests.training import _model as m

transformers = pytest.importorskip("transformers")

from torch_ep.integrations.transformers import register  # noqa: E402

H, I, E, K, VOCABULARY = m.HIDDEN, m.INTERMEDIATE, m.EXPERTS, m.TOP_K, 64  # noqa: E741
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": H,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": K,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
    "use_cache": False,
}
LOCAL = {"num_local_experts": E, "intermediate_size": I}
ROUTED = {"n_routed_experts": E, "moe_intermediate_size": I}
MLA = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
FAMILIES = {
    "mixtral": LOCAL,
    "qwen3_moe": {"num_experts": E, "moe_intermediate_size": I, "norm_topk_prob": True},
    "olmoe": {"num_experts": E, "intermediate_size": I},
    "granitemoe": LOCAL | {"tie_word_embeddings": True},
    "gpt_oss": LOCAL | {"head_dim": 16},
    "deepseek_v3": ROUTED | MLA | {"intermediate_size": I, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 2},
    "deepseek_v4": ROUTED
    | {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 16,
        "o_groups": 2,
        "o_lora_rank": 16,
        "swiglu_limit": 1.5,
        "layer_types": ["sliding_attention"] * 2,
        "mlp_layer_types": ["hash_moe", "moe"],
    },
}


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "_apply_gate")]


def build(family, implementation="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("proj_bias"):
                tensor.normal_()
            if name.endswith("tid2eid"):
                tensor.random_(E)
    for experts in experts_of(model):
        if family == "gpt_oss":
            experts.limit = 1.5  # so that the clamp matters
    return model


def tokens(rank, device):
    return torch.randint(VOCABULARY, (2, 7 + 5 * rank), generator=torch.Generator().manual_seed(rank)).to(device)


class SameRouting(torch.overrides.TorchFunctionMode):
    """Records the choices of `topk`, or replays them, so that rounding cannot send a token to another expert."""

    def __init__(self, choices=None):
        super().__init__()
        self.replay, self.choices = choices is not None, list(choices or ())

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, torch.Tensor.topk):
            return result
        if not self.replay:
            self.choices.append(result.indices)
            return result
        indices = self.choices.pop(0)
        return torch.return_types.topk((args[0].gather(-1, indices), indices))


def backward(model, ids, scale=1.0):
    logits = model(ids).logits
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    (scale * torch.nn.functional.cross_entropy(wide.flatten(0, 1), ids.flip(1).flatten())).backward()
    return m.whole(logits)


def gradients(model):
    return {name: m.whole(weight.grad) for name, weight in model.named_parameters() if weight.grad is not None}


def cast(model, device, dtype):
    """Parameters only, as FSDP's mixed precision does."""
    for parameter in model.to(device).parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def assert_matches_eager(model, original, device, rank=0, world_size=1):
    batches, choices = [tokens(each, device) for each in range(world_size)], [None] * world_size
    expected = []
    for dtype in torch.float64, m.DTYPES[device]:
        twin, logits = cast(copy.deepcopy(original), device, dtype), []
        for each, ids in enumerate(batches):
            with SameRouting(choices[each]) as routing:
                logits.append(backward(twin, ids, 1 / world_size))
            choices[each] = choices[each] or routing.choices
        expected.append(gradients(twin) | {"logits": logits[rank]})
    with SameRouting(choices[rank]):
        logits = backward(model, batches[rank])
    exact, plain = expected
    assert any("experts" in name for name in exact)
    ours = gradients(model) | {"logits": logits}
    m.assert_as_close_as(*map(by_size, (ours, plain, exact)))


def by_size(tensors):
    """Joins the tiny tensors, since the ratio of two errors of a few numbers each is mostly chance."""
    tiny = [tensor.flatten().double() for _, tensor in sorted(tensors.items()) if tensor.numel() < 64]
    large = {name: tensor for name, tensor in tensors.items() if tensor.numel() >= 64}
    return large | ({"tiny gradients": torch.cat(tiny)} if tiny else {})


def fused(model):
    return {experts._fused for experts in experts_of(model)}


GATES = {family: (torch_ep.SwiGLU(), False) for family in FAMILIES} | {
    "gpt_oss": (torch_ep.SwiGLU(1.702, 1.5, 1.0), True),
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


def without_gate(model):
    """Experts as in Nemotron-H: `down(act(up(x)))`."""
    for experts in experts_of(model):
        experts.has_gate, experts.up_proj = False, torch.nn.Parameter(experts.gate_up_proj[:, :I].detach().clone())
        del experts.gate_up_proj
    return model


def variant(name):
    if name in FAMILIES:
        return build(name)
    if name == "relu":
        return build("mixtral", hidden_act="relu")
    if name == "no gate":
        return without_gate(build("mixtral", "batched_mm"))
    model = build("gpt_oss")
    for experts in experts_of(model):
        experts.__class__ = type("ClampedLate", (type(experts),), {"_apply_gate": clamp_after_silu})
    return model


def spread(model, device, shape):
    mesh = m.mesh_of(device, shape)
    policy = MixedPrecisionPolicy(m.DTYPES[device], torch.float32, cast_forward_inputs=False)
    backend = "cuda" if device == "cuda" else "auto"
    return torch_ep.parallelize(model, mesh, max_tokens=64, backend=backend, mp_policy=policy)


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
            backward(model, tokens(rank, device))
            seen.append(gradients(model))
    torch.testing.assert_close(*seen)


@pytest.mark.parametrize(("selective", "compiled"), [(False, False), (True, False), (False, True)])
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
    assert_matches_eager(model, build("mixtral", **changes), "cpu")
    assert fused(model) == {expected}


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
    assert [experts._fused[0].limit for experts in experts_of(models[0])] == [1.5, 0.5, 1.5]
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
    for spoil, reason in *REFUSED, (mark_quantised, "quantised with mxfp4"):
        model = build("mixtral")
        spoil(model)
        with pytest.raises(ValueError, match=reason):
            spread(model, "cpu", (1, 1, 2))
        assert model.config._experts_implementation == "eager"


def test_parallelize_refuses_them_too(ranks):
    ranks(refusals, 2)


def generation(rank, arguments):
    from examples import generate

    return generate.generate(generate.arguments().parse_args(arguments), torch.device("cpu"))


def test_the_generation_example_gives_stocks_text(ranks, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model = build("qwen3_moe", use_cache=True)
    model.save_pretrained(tmp_path)
    arguments = [str(tmp_path), "w1 w2 w3", "w9", "w4 w5 w6 w7 w8", "--max-new-tokens", "8"]
    stock = functools.partial(generation, 0, [*arguments, "--stock"])

    # Ending the first answer early leaves its rank with nothing to do but serve the other.
    model.generation_config.eos_token_id = int(stock()[0].split()[2][1:])
    model.save_pretrained(tmp_path)
    expected = stock()
    assert len(expected[0].split()) < len(expected[1].split())
    assert ranks(generation, 2, arguments) == [expected] * 2
