"""Steps of a Hugging Face model, with its own grouped_mm experts and with ours."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from torch_ep.cli._card import MIB, Card
from torch_ep.cli._layers import Layer
from torch_ep.cli._output import Row, progress
from torch_ep.cli._stock import Yardstick

QWEN3_30B: dict[str, Any] = {
    "num_hidden_layers": 4,
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
TRAINING_BATCH = (4, 2048)
DECODE_BATCH = (32, 128)
IMPLEMENTATIONS = ("grouped_mm", "torch_ep")


def steps(card: Card) -> Iterator[Row]:
    if find_spec("transformers") is None:
        progress("skipped, because transformers is not installed")
        return
    import transformers

    from torch_ep.integrations.transformers import register

    register()
    torch.manual_seed(0)
    with card.device:
        config = transformers.Qwen3MoeConfig(**QWEN3_30B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    yield from _training(card, model)
    with torch.no_grad():
        rows = list(_decode(card, model.eval(), transformers.StaticCache(config, max_cache_len=DECODE_BATCH[1])))
    yield from rows


def _training(card: Card, model: Any) -> Iterator[Row]:
    tokens = torch.randint(model.config.vocab_size, TRAINING_BATCH, device=card.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)  # The routing stays as it is.

    def step(update: bool) -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        if update:
            optimizer.step()
        optimizer.zero_grad()

    _check(model, partial(step, True))
    for name, update in (("training step with AdamW", True), ("forward + backward", False)):
        runs = {who: partial(_using, model, who, partial(step, update)) for who in IMPLEMENTATIONS}
        row = _row(name, tokens.numel(), card.race(runs, name))
        lasting = [*model.parameters(), *(tensor for state in optimizer.state.values() for tensor in state.values())]
        resident = sum(tensor.nbytes for tensor in lasting) / MIB
        yield row | {f"{who} peak MiB": resident + card.peak_mib(run) for who, run in runs.items()}


def _decode(card: Card, model: Any, cache: Any) -> Iterator[Row]:
    batch, length = DECODE_BATCH
    tokens = torch.randint(model.config.vocab_size, DECODE_BATCH, device=card.device)
    model(tokens[:, :-1], past_key_values=cache, logits_to_keep=1)
    position = torch.full((batch, 1), length - 1, device=card.device)
    mask = torch.ones(batch, 1, 1, length, dtype=torch.bool, device=card.device)

    def step() -> Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(length - 1)
        return model(tokens[:, -1:], attention_mask=mask, position_ids=position, past_key_values=cache).logits

    _check(model, step)
    runs = {who: partial(_using, model, who, step) for who in IMPLEMENTATIONS}
    graphs = {who: card.graph(run) for who, run in runs.items()}
    for name, contenders in ("decode step, eager", runs), ("decode step, CUDA graph", graphs):
        yield _row(name, batch, card.race(contenders, name))


def _using(model: Any, implementation: str, step: Callable[[], object]) -> None:
    model.set_experts_implementation(implementation)
    step()


def _check(model: Any, step: Callable[[], object]) -> None:
    """Judges the first layer's experts. Later layers may route a token differently over a rounding error."""
    experts = model.model.layers[0].mlp.experts
    seen: list[Tensor] = []
    with experts.register_forward_hook(lambda _, inputs, y: seen.extend(t.detach().clone() for t in (*inputs, y))):
        _using(model, "torch_ep", step)
    x, ids, weights, y = seen
    Yardstick(Layer(x, ids, weights, experts.gate_up_proj.detach(), experts.down_proj.detach())).check("torch_ep", y)


def _row(step: str, tokens: int, ms: dict[str, float]) -> Row:
    times = {f"{who} ms": time for who, time in ms.items()}
    return {"step": step, "tokens": tokens, **times, "speed-up": ms["grouped_mm"] / ms["torch_ep"]}
