"""Plugs torch_ep into transformers, and into PEFT and the Trainer where those are installed."""

import functools
from importlib.util import find_spec

from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from torch_ep._compat import transformers as compat
from torch_ep.integrations.transformers import _experts, _families, _quantizers, _saving, _sharded
from torch_ep.integrations.transformers._layout import NAME


@functools.cache
def install() -> None:
    """Models that do not ask for torch_ep behave as before."""
    ALL_EXPERTS_FUNCTIONS.register(NAME, _experts.forward)
    ALL_FP8_EXPERTS_FUNCTIONS.register(NAME, _experts.forward)
    _families.install()
    _saving.install()
    compat.choose_quantizers(_quantizers.chosen)
    if compat.SHARDS_EXPERTS:
        _sharded.install()
    if find_spec("peft"):
        from torch_ep.integrations.transformers import _adapters, _merging

        _adapters.install()
        _merging.install()
    if find_spec("accelerate"):  # The Trainer needs it.
        from torch_ep.integrations.transformers import _trainer

        _trainer.install()
