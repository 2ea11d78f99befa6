"""Without `max_tokens`, the workspace follows the inputs."""

from unittest import mock

import pytest
import torch

from tests.integrations._models import VOCABULARY, build, greedy, spread
from tests.training import _model as m
from torch_ep.training._growth import FIRST_MAX_TOKENS, count_tokens


def test_counting_tokens():
    ids, rows, mask = torch.zeros(2, 5, dtype=torch.int64), torch.zeros(3, 4, 99), torch.zeros(50, 50, dtype=torch.bool)
    assert [count_tokens(ids), count_tokens(rows), count_tokens(mask), count_tokens(None, "text")] == [10, 12, 0, 0]
    assert count_tokens((ids,), {"batch": [{"x": rows}], "mask": mask}) == 12


def growing(rank, device):
    """Only one rank's batch outgrows the workspace, and it does so between a forward and its backward."""
    sizes, seen = [(3, 9), (5, 300), (1000, 2), (7, 7)], []
    for max_tokens in None, 1024:
        model, room = m.Model().to(device), []
        with m.spread(model, device, (1, 1, 2), max_tokens=max_tokens) as group:
            losses = []
            for seed, tokens in enumerate(sizes):
                losses.append(model(*m.batch(seed, tokens[rank], device)))
                room.append(group._config.max_tokens)
            sum(losses).backward()
            group.check()
            seen.append(m.gradients(model))
        assert room == ([1024] * 4 if max_tokens else [FIRST_MAX_TOKENS, 320, 1024, 1024])
    torch.testing.assert_close(*seen, rtol=0, atol=0)


@pytest.mark.parametrize("device", m.DEVICES)
def test_growing_changes_no_bit(ranks, device):
    ranks(growing, 2, device, device=device)


def agreements(rank):
    model = build("qwen3_moe")
    prompt = torch.randint(VOCABULARY, (4, 3 + 37 * rank), generator=torch.Generator().manual_seed(0))
    expected = greedy(model, prompt)
    with spread(model, "cpu", fsdp=False) as group:
        with mock.patch.object(group._members, "agree", wraps=group._members.agree) as agree:
            assert torch.equal(greedy(model, prompt), expected)
        counts = [call.args[0] for call in agree.call_args_list if call.args[1] == "the model's forward"]
        assert counts == [prompt.numel()] + [4] * 5
        assert group._config.max_tokens == 160  # The attention mask has grown past that, and does not count.
        model.model(inputs_embeds=torch.zeros(1, 200 * rank + 1, m.HIDDEN))  # the backbone by itself
        assert group._config.max_tokens == 224


def test_generation_agrees_once_per_call(ranks):
    ranks(agreements, 2)
