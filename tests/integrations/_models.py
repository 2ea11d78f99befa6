"""Tiny random Hugging Face models, and their comparison with their own eager experts."""

import copy

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import torch_ep
from tests.training import _model as m

transformers = pytest.importorskip("transformers")

from torch_ep._compat.transformers import SHARDS_EXPERTS  # noqa: E402
from torch_ep.integrations.transformers import register  # noqa: E402

newest = pytest.mark.skipif(not SHARDS_EXPERTS, reason="needs transformers 5.27")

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
    "gpt_oss": LOCAL | {"head_dim": 16, "swiglu_limit": 1.5},
    "deepseek_v3": ROUTED | MLA | {"intermediate_size": I, "first_k_dense_replace": 1, "n_group": 2, "topk_group": 2},
    "nemotron_h": ROUTED
    | {
        "layers_block_type": ["attention", "moe"],
        "moe_shared_expert_intermediate_size": I,
        "head_dim": 16,
        "n_group": 1,
    },
    "llama4_text": LOCAL | {"head_dim": 16, "intermediate_size_mlp": I},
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
    """Each activation that was found, and whether it is interleaved. None for one that the kernel lacks."""
    findings = (experts._finding for experts in experts_of(model))
    return {each.activation and (each.activation, each.interleaved) for each in findings}


def spread(model, device, shape=(1, 1, 2), **options):
    if options.get("fsdp", True):
        options.setdefault(
            "mp_policy", MixedPrecisionPolicy(m.DTYPES[device], torch.float32, cast_forward_inputs=False)
        )
    backend = "cuda" if device == "cuda" else "auto"
    return torch_ep.parallelize(model, m.mesh_of(device, shape), backend=backend, timeout=120, **options)


def load(folder, dtype=torch.float32, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


def load_sharded(folder, dtype=torch.float32, max_tokens=None, **sizes):
    """By default FSDP and the experts both span two ranks."""
    register(max_tokens=max_tokens, timeout=120)
    plan = transformers.distributed.DistributedConfig(
        **sizes or {"fsdp_size": 2, "ep_size": 2}, ep_implementation="torch_ep"
    )
    return load(folder, dtype, distributed_config=plan)


def save_tokenizer(folder):
    """Word i is "wi"."""
    from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    pad, end = (AddedToken(word, single_word=True, special=True) for word in ("w0", "w1"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token=pad, eos_token=end).save_pretrained(folder)


def greedy(model, prompt, count=6, **options):
    return model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, do_sample=False, use_cache=True, **options
    )
