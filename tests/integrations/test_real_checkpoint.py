"""Granite 3.1 on two CPU ranks, against stock. It downloads 2.7 GB, and needs about 14 GB of memory."""

import os
from unittest import mock

import pytest
import torch

from tests.integrations._models import experts_of, greedy, load, load_sharded, newest, transformers
from tests.integrations.test_sharded import MostExperts, losses_of, with_lora
from torch_ep.integrations.transformers import group_of
from torch_ep.testing import run_ranks

pytestmark = [newest, pytest.mark.exhaustive]

NAME, EXPERTS, MATRIX = "ibm-granite/granite-3.1-1b-a400m-instruct", 32, 1024 * 512
PROMPTS = "What is a GPU?", "Name the capital of France, in one word."
SAMPLES = "A GPU runs many threads at once, and hides the latency of memory.", "Each token visits eight experts."
LEARNING_RATE = 0.01


def answer(model, rank):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    chat = [{"role": "user", "content": PROMPTS[rank]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    return tokenizer.decode(greedy(model, prompt, 16)[0, prompt.shape[1] :])


def sample(rank):
    return transformers.AutoTokenizer.from_pretrained(NAME)(SAMPLES[rank], return_tensors="pt").input_ids


def stock(rank, folder):
    model = load(NAME)
    texts = [answer(model, each) for each in range(2)]
    model = with_lora(model)
    model.save_pretrained(folder / "first adapter")
    return texts, losses_of(model, [sample(each) for each in range(2)], LEARNING_RATE)


def ours(rank, folder):
    from peft import PeftModel

    with mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"), MostExperts(MATRIX) as loading:
        model = load_sharded(NAME)
    assert loading.most == EXPERTS // 2
    assert {len(each.to_local()) for experts in experts_of(model) for each in experts.parameters()} == {EXPERTS // 2}
    with group_of(model):
        text = answer(model, rank)
        model = PeftModel.from_pretrained(model, folder / "first adapter", is_trainable=True)
        losses = losses_of(model, [sample(rank)], LEARNING_RATE)
        model.merge_and_unload().save_pretrained(folder / "merged")
    return text, losses


@torch.no_grad()
def reloaded(rank, folder):
    model, report = load(folder / "merged", output_loading_info=True)
    assert not any(report.values())
    return torch.stack([model(input_ids=sample(each), labels=sample(each)).loss for each in range(2)])


def test_load_generate_adapt_and_save(tmp_path):
    def run(function, ranks):
        """In new processes, which give their memory back."""
        return run_ranks(function, ranks, tmp_path, how="processes", device="cpu", timeout=1800)

    [(expected_texts, expected)] = run(stock, 1)
    texts, losses = zip(*run(ours, 2), strict=True)
    [saved] = run(reloaded, 1)
    print(texts, torch.cat(losses, 1).tolist(), expected.tolist(), saved.tolist(), sep="\n")
    assert list(texts) == expected_texts
    assert (expected[0] - expected[-1]).min() > 0.1
    torch.testing.assert_close(torch.cat(losses, 1), expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(saved, expected[-1], rtol=1e-4, atol=0)
