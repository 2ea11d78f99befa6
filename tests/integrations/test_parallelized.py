"""A Hugging Face model after `parallelize`: generating, saving, and starting from the meta device."""

import functools

import pytest
import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.fsdp import FSDPModule

import torch_ep
from tests.integrations._models import (
    COMMON,
    E,
    I,
    K,
    build,
    experts_of,
    gradients,
    greedy,
    load,
    save_tokenizer,
    spread,
    tokens,
    transformers,
)
from tests.training import _model as m


def saving(rank, folder, family, shape, fsdp):
    model, expected = build(family), build(family).state_dict()
    with spread(model, "cpu", shape, fsdp=fsdp), torch.no_grad():
        model(tokens(rank, "cpu"))  # which leaves some parameters gathered
        model.save_pretrained(folder, max_shard_size="300KB")
    loaded, report = load(folder, output_loading_info=True)  # on both ranks, so the files must be there by now
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (family == "granitemoe")


@pytest.mark.parametrize(
    "case", [("qwen3_moe", (1, 1, 2), True), ("granitemoe", (1, 2, 1), True), ("gpt_oss", (1, 1, 2), False)], ids=str
)
def test_save_pretrained(ranks, tmp_path, case):
    ranks(saving, 2, tmp_path, *case)


def long_prompt(rank):
    model, prompt = build("qwen3_moe"), tokens(rank, "cpu")
    short = prompt[:, :3]
    expected = greedy(model, short)
    with spread(model, "cpu", fsdp=False, max_tokens=tokens(1, "cpu").numel() - 1) as group:
        with pytest.raises(torch_ep.Error, match="rank 1"):
            greedy(model, prompt)
        group.reset()
        assert torch.equal(greedy(model, short), expected)


def test_a_prompt_over_max_tokens_raises_on_every_rank(ranks):
    ranks(long_prompt, 2)


def skipped_layers(rank):
    model = build("mixtral")
    with spread(model, "cpu", fsdp=False) as group, torch.no_grad():
        model.model.layers[rank].forward = lambda hidden_states, **_: hidden_states
        with pytest.raises(torch_ep.OutOfStepError) as caught:
            model(tokens(rank, "cpu"))
        group.reset()
    assert all(f"model.layers.{layer}.mlp.experts" in str(caught.value) for layer in (0, 1))


def test_ranks_that_skip_different_layers_are_told_which(ranks):
    ranks(skipped_layers, 2)


def ernie():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 12, 8]}
    text = COMMON | {
        "moe_num_experts": E,
        "moe_k": K,
        "moe_intermediate_size": [I, I // 2],
        "intermediate_size": I,
        "rope_parameters": rope,
        "mlp_layer_types": ["sparse"] * 2,
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 2}
    config = transformers.Ernie4_5_VLMoeConfig(text_config=text, vision_config=vision, image_token_id=63)
    return transformers.Ernie4_5_VLMoeForConditionalGeneration._from_config(config, experts_implementation="eager")


def ernie_inputs(rank):
    """Only rank 0 has an image."""
    ids = tokens(rank, "cpu")[:1] % 60
    if rank:
        return {"input_ids": ids}
    ids[:, 2:6] = 63
    pixels = torch.randn(16, 12, generator=torch.Generator().manual_seed(0))
    types = (ids == 63).int()
    return {
        "input_ids": ids,
        "pixel_values": pixels,
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": types,
        "moe_mm_token_type_ids": types,
    }


def one_image(rank):
    model, stock, inputs = ernie(), ernie(), ernie_inputs(rank)
    expected = [stock(**ernie_inputs(each)).logits for each in range(2)]
    (sum(logits.square().mean() for logits in expected) / 2).backward()
    generate = {"max_new_tokens": 3, "do_sample": False, "use_cache": True}
    with spread(model, "cpu", fsdp=False):
        logits = model(**inputs).logits
        torch.testing.assert_close(logits, expected[rank])
        logits.square().mean().backward()
        for ours, theirs in zip(experts_of(model), experts_of(stock), strict=True):
            torch.testing.assert_close(gradients(ours), gradients(theirs))
        assert torch.equal(model.generate(**inputs, **generate), stock.generate(**inputs, **generate))

    model = ernie()
    with spread(model, "cpu"):
        for call in model, functools.partial(model.generate, **generate):
            with pytest.raises(ValueError, match=r"1 of 2 ranks passed pixel_values.*parallelize\(fsdp=False\)"):
                call(**inputs)
        assert torch.equal(model.generate(**ernie_inputs(0), **generate), stock.generate(**ernie_inputs(0), **generate))


def test_an_image_on_one_rank_works_without_fsdp_and_is_refused_with_it(ranks):
    ranks(one_image, 2)


def from_meta(rank):
    def empty(family):
        with torch.device("meta"):
            model = build(family)
        return model, spread(model, "cpu")

    original, ids = build("granitemoe"), tokens(rank, "cpu")
    model, group = empty("granitemoe")
    with group:
        model.to_empty(device="cpu")
        set_model_state_dict(model, original.state_dict(), options=StateDictOptions(full_state_dict=True))
        torch.testing.assert_close(model(ids).logits, original(ids).logits)

    model, group = empty("deepseek_v3")
    with group:
        assert all(isinstance(layer, FSDPModule) for layer in model.model.layers)  # The first has no experts.
        model.to_empty(device="cpu")
        model.init_weights()
        for name in "experts.gate_up_proj", "experts.down_proj", "gate.weight":
            rows = m.whole(model.model.layers[1].mlp.get_parameter(name)).flatten(1)
            assert len(rows.unique(dim=0)) == E


def test_starting_from_the_meta_device(ranks):
    ranks(from_meta, 2)


def generation(rank, arguments):
    from examples import generate

    return generate.generate(generate.arguments().parse_args(arguments), torch.device("cpu"))


def test_the_generation_example_gives_stocks_text(ranks, tmp_path):
    save_tokenizer(tmp_path)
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
