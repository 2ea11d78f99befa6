"""`generate` on ranks whose prompts and answers differ in length, against stock in one process."""

from unittest import mock

import pytest
import torch

import torch_ep
from tests.integrations._models import E, build, experts_of, greedy, load_sharded, newest, spread, tokens, transformers
from tests.training import _model as m
from torch_ep.integrations.transformers import group_of

REPLAY = torch.cuda.CUDAGraph.replay
MODES = {
    "greedy": {},
    "beams": {"num_beams": 2},
    "static cache": {"cache_implementation": "static"},
    "chunked prompt": {"prefill_chunk_size": 4},
    "guidance": {"guidance_scale": 1.5},
    "lookup": {"prompt_lookup_num_tokens": 2},
}


def two_turns(model, prompt, count):
    """The second goes on from the cache of the first."""
    first = greedy(model, prompt, count, return_dict_in_generate=True)
    name = next(name for name, value in first.items() if isinstance(value, transformers.Cache))
    assert first[name].get_seq_length() == first.sequences.shape[1] - 1
    return greedy(model, torch.cat([first.sequences, prompt], dim=1), 2, **{name: first[name]})


def uneven(rank, fsdp):
    model, prompt = build("qwen3_moe", num_hidden_layers=1), tokens(rank, "cpu")[:1]

    def answers():
        counts = [2 + 3 * ((rank + index) % 2) for index in range(len(MODES))]
        seen = {name: greedy(model, prompt, count, **MODES[name]) for name, count in zip(MODES, counts, strict=True)}
        return seen | {"two turns": two_turns(model, prompt, counts[0])}

    expected = answers()
    vars(model).pop("_previous_max_cache_length", None)
    with spread(model, "cpu", fsdp=fsdp):
        torch.testing.assert_close(answers(), expected)


@pytest.mark.parametrize("fsdp", [False, True])
def test_a_rank_that_has_finished_serves_the_other(ranks, fsdp):
    ranks(uneven, 2, fsdp)


def compiled(rank, device, folder):
    """With a folder the ranks share a prompt. Without one, rank 0 finishes early."""
    own = 0 if folder else rank
    prompt, count, graphs, calls = tokens(own, device), 3 + 5 * (own or bool(folder)), [], []
    dtype = torch.float16 if device == "cuda" else torch.float32
    if folder:
        model = load_sharded(folder, dtype, max_tokens=32, tp_size=2, ep_size=2, tp_plan={})
    else:
        spread(model := build("mixtral", num_hidden_layers=1).to(device, dtype), device, fsdp=False, max_tokens=32)

    shift = torch.zeros((), dtype=torch.int64, device=device)  # of the experts' ids
    experts_of(model)[0].register_forward_pre_hook(lambda _, args: (args[0], args[1] + shift, args[2]))

    def counting(graph, _):
        graphs.append(graph)
        return lambda *inputs: calls.append(graph) or graph(*inputs)

    options = {"cache_implementation": "static"}
    if device == "cpu":
        options["compile_config"] = transformers.CompileConfig(fullgraph=True, backend=counting, mode=None)
        options["compile_config"]._compile_all_devices = True
    torch.compiler.reset()
    with group_of(model) as group:
        expected = greedy(model, prompt, count)
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=REPLAY) as replay:
            assert torch.equal(greedy(model, prompt, count, **options), expected)
        if device == "cuda":  # Of the 7 steps after the prompt, one warms up and one is recorded.
            assert replay.call_count >= 5
        else:
            assert (len(graphs), len(calls)) == (1, 7)

        # A rank that has no compiled step to repeat serves eagerly.
        count = count if folder or rank else 1
        assert torch.equal(greedy(model, prompt, count, **options), expected[:, : prompt.shape[1] + count])

        # A fault in a compiled step is raised before a token is drawn from its NaN.
        def spoil(ids, scores):
            assert not scores.isnan().any()
            shift.fill_(E * rank)
            return scores

        if not folder:
            with pytest.raises(torch_ep.Error, match="rank 1"):
                greedy(model, prompt, 3, logits_processor=[spoil], **options)
            group.reset()
    torch.compiler.reset()  # NCCL waits for its graphs to be gone before it shuts down.


@pytest.mark.parametrize("route", ["parallelize", pytest.param("sharded", marks=newest)])
@pytest.mark.parametrize("device", m.DEVICES)
def test_with_max_tokens_each_step_is_one_graph(ranks, tmp_path, device, route):
    """On the GPU it is a CUDA graph. A rank that has finished goes on replaying it."""
    build("mixtral", num_hidden_layers=1).save_pretrained(tmp_path)
    ranks(compiled, 2, device, tmp_path if route == "sharded" else None, device=device)


def sampling(rank, folder):
    model, stock = load_sharded(folder, tp_size=2, ep_size=2), build("mixtral")
    options = {"input_ids": tokens(0, "cpu"), "max_new_tokens": 4, "do_sample": True, "use_cache": True}
    torch.manual_seed(0)
    expected = [stock.generate(**options) for _ in range(2)]
    own = torch.manual_seed(rank).get_state()
    with group_of(model):
        torch.testing.assert_close([model.generate(**options) for _ in range(2)], expected)
    assert torch.equal(torch.get_rng_state(), own) == (rank == 1)


@newest
def test_ranks_that_share_a_batch_sample_as_the_first_does(ranks, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    ranks(sampling, 2, tmp_path)


def absent(rank):
    model, prompt = build("mixtral", num_hidden_layers=1), tokens(rank, "cpu")
    expected = greedy(model, prompt, 2)
    with spread(model, "cpu", fsdp=False) as group:
        with pytest.raises(torch_ep.OutOfStepError, match=r"generate\(\)"):
            greedy(model, prompt, 2) if rank else group.check()
        group.reset()
        with pytest.raises(ValueError, match=r"continuous batching.*call generate"):
            model.generate_batch(prompt.tolist(), transformers.GenerationConfig(max_new_tokens=2 + rank))
        assert torch.equal(greedy(model, prompt, 2), expected)


def test_a_rank_that_does_not_generate_is_named_and_continuous_batching_is_refused(ranks):
    ranks(absent, 2)
