"""Images, video and sound under FSDP, where a rank that skips an encoder leaves the others alone in its gathers."""

from typing import Any

import torch

_INPUTS = ("pixel_values", "pixel_values_videos", "image_patches", "input_features", "input_values")


def takes_media(model: Any) -> bool:
    kinds = model.input_modalities
    return set([kinds] if isinstance(kinds, str) else kinds) != {"text"}


@torch.compiler.disable
def require_same(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Collective. Raises on every rank unless all pass the same kinds of input."""
    passed = model._spread.gather([name for name in _INPUTS if kwargs.get(name) is not None], "the model's encoders")
    for name in _INPUTS:
        if 0 < (count := sum(name in theirs for theirs in passed.values())) < len(passed):
            raise ValueError(
                f"{count} of {len(passed)} ranks passed {name}, but under FSDP every rank must run the same encoders; "
                "batch the samples so that all ranks have such an input or none has, or generate without FSDP: with "
                "parallelize(fsdp=False), or with tp_size in place of fsdp_size"
            )
