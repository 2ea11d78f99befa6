"""`generate` on ranks that have different amounts of work.

Every call of the model needs all ranks. So before each one the ranks tell each other whether they are still generating,
and a rank that is not calls the model on a made-up input. transformers' `synced_gpus` would keep that rank in the
decoding loop instead, where it writes on into its cache, and which has only some of the calls.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import Cache, GenerationMixin

from torch_ep._compat.patches import wrap
from torch_ep.integrations._kind import is_experts
from torch_ep.integrations.transformers import _media
from torch_ep.integrations.transformers._spread import Spread, pretrained_models, reshard


class _Work:
    """What a model is doing in `generate`. Each model that can generate holds one as `_work`."""

    def __init__(self) -> None:
        self.announces = False  # whether a call of the model must first tell the other ranks
        self.compiled_step: tuple[Callable[..., Any], dict[str, Any]] | None = None  # the last one, with its inputs


def install(root: nn.Module, spread: Spread) -> None:
    models = pretrained_models(root)
    if spread.fsdp and models and _media.takes_media(models[0]):
        models[0].register_forward_pre_hook(_media.require_same, with_kwargs=True)
    for model in models:
        if isinstance(model, GenerationMixin) and any(map(is_experts, model.modules())):
            model._work = _Work()
            model.generate = types.MethodType(_generate, model)
            model.get_compiled_call = types.MethodType(_compiled_call, model)
            if spread.has_own_batches:
                model.init_continuous_batching = _refuse_continuous_batching
            if model is not root:  # as under PEFT, whose `generate` goes around the root
                spread.guard.watch(model)
            model.register_forward_pre_hook(_before_call, prepend=True)
    if spread.fsdp and hasattr(root, "generate") and (root not in models or _media.takes_media(root)):
        # `generate` then calls parts of the model by themselves, and the root's parameters must be gathered for them.
        register_fsdp_forward_method(root, "generate")
        wrap(root, "generate", functools.partial(_then_reshard, root))


def _refuse_continuous_batching(*args: Any, **kwargs: Any) -> None:
    raise ValueError(
        "in continuous batching a rank that has finished would stop serving the others' tokens; call generate, or give "
        "all ranks the same prompts with DistributedConfig(tp_size=ranks, ep_size=ranks)"
    )


def _then_reshard(root: nn.Module, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """FSDP does not reshard a root inside its own call."""
    output = stock(*args, **kwargs)
    reshard(root)
    return output


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    spread, work = model._spread, model._work
    if spread.fsdp and _media.takes_media(model):
        _media.require_same(model, args, kwargs)
    uneven = spread.has_own_batches
    try:
        with _sampling_alike(spread), _announcing(work, uneven):
            output = type(model).generate(model, *args, **{**kwargs, "synced_gpus": False})
        step = work.compiled_step
    finally:
        work.compiled_step = None
    if uneven:
        keeps_cache = not isinstance(output, Tensor) or any(isinstance(each, Cache) for each in kwargs.values())
        _serve(model, None if keeps_cache else step)
    # Or an optimizer, or PEFT, would next take the copies for the parameters. A wrapper may still be in its call.
    reshard(model, with_wrapper=False)
    spread.group.check()  # for a model that the caller has compiled whole
    return output


@torch.no_grad()
def _serve(model: Any, compiled_step: tuple[Callable[..., Any], dict[str, Any]] | None) -> None:
    """Until all ranks have finished. Repeating a compiled step needs no new graph, and keeps the others' pace."""
    token = torch.zeros(1, 1, dtype=torch.int64, device=model._spread.mesh.device_type)
    call, inputs = compiled_step or (model, {"input_ids": token, "position_ids": token, "use_cache": False})
    while _anyone_generates(model, False):
        for each in inputs.values():
            if isinstance(each, Cache):
                each.reset()  # or it would overflow
        call(**inputs)


@torch.compiler.disable(
    reason="the ranks agree here on who is still generating; pass generate a compile_config instead"
)
def _anyone_generates(model: Any, this_rank: bool) -> bool:
    return any(model._spread.gather(this_rank, "generate()").values())


def _before_call(model: Any, _: Any) -> None:
    if model._work.announces:
        _anyone_generates(model, True)


def _compiled_call(model: Any, *args: Any, **kwargs: Any) -> Callable[..., Any]:
    """transformers compiles the model's hooks with it, so the ranks meet outside, as they do around an eager step."""
    compiled, work = type(model).get_compiled_call(model, *args, **kwargs), model._work

    def step(**inputs: Any) -> Any:
        _before_call(model, ())
        if work.announces:
            work.compiled_step = step, inputs
        with _announcing(work, False):
            return model._spread.guard.infer(lambda: compiled(**inputs))

    return step


@contextlib.contextmanager
def _announcing(work: _Work, announces: bool) -> Iterator[None]:
    before, work.announces = work.announces, announces
    try:
        yield
    finally:
        work.announces = before


@contextlib.contextmanager
def _sampling_alike(spread: Spread) -> Iterator[None]:
    """Ranks that share a batch must draw the same tokens, so they borrow the random state of the first of them."""
    if len(spread.sharing_batch) == 1:
        yield
        return
    device = spread.mesh.device_type
    generator: Any = torch if device == "cpu" else torch.get_device_module(device)
    own = bytes(generator.get_rng_state().tolist())
    first = spread.gather(own, "the start of generate()")[spread.sharing_batch[0]]
    generator.set_rng_state(torch.tensor(list(first), dtype=torch.uint8, device="cpu"))
    try:
        yield
    finally:
        if first != own:
            generator.set_rng_state(torch.tensor(list(own), dtype=torch.uint8, device="cpu"))
