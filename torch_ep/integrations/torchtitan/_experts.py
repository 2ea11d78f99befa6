"""torchtitan's `RoutedExperts`, computed by one `mega_moe`."""

from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config import derive
from torchtitan.models.base.module import Module
from torchtitan.models.common import activation
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from torch_ep._activations import SwiGLU
from torch_ep._api import layer_tag, mega_moe
from torch_ep._group import ExpertGroup
from torch_ep.ops._sums import local_matrix

# An override for dense layers, which also reaches the experts. Its module needs Triton, so it is not imported.
_TRITON_SWIGLU = "torchtitan_recipes.overrides.fused_swiglu", "FusedSwiGLU"


class FusedExperts(RoutedExperts):
    """`w13` and `w2` stay torchtitan's modules, which it initialises, shards and saves. They are never called."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        top_k: int
        token_dispatcher: None = None  # torchtitan refuses CUDA graphs to a model that has one of its dispatchers

        @classmethod
        def replacing(cls, stock: RoutedExperts.Config) -> "FusedExperts.Config":
            if stock._owner is not RoutedExperts:
                raise ValueError(f"torch_ep would not run the forward of {stock._owner.__name__}; use RoutedExperts")
            return derive(stock, cls, top_k=stock.token_dispatcher.top_k, token_dispatcher=None)

        def __post_init__(self) -> None:
            """It runs again when the model is built, and so sees later transforms and overrides."""
            _activation_of(self.activation_fn)
            for name, linear in ("w13", self.w13), ("w2", self.w2):
                if linear._owner not in (GroupedLinear, GptOssGroupedLinear):
                    raise ValueError(
                        f"torch_ep needs {name} to be a plain GroupedLinear, got {linear._owner.__name__}; keep the "
                        "routed experts out of quantization converters and of LoRATransform's target_modules"
                    )
            if self.output_postprocess is not None:
                raise ValueError(
                    "torch_ep cannot run output_postprocess on each expert's output; set it to None, or leave "
                    "with_torch_ep out"
                )
            if self.w2.in_features % 8 or self.w2.out_features % 8:
                raise ValueError(
                    "torch_ep needs the model's and the experts' widths to be multiples of 8, got "
                    f"{self.w2.out_features} and {self.w2.in_features}"
                )

    def __init__(self, config: Config) -> None:
        Module.__init__(self)
        self.w13, self.w2 = config.w13.build(), config.w2.build()
        self.top_k = config.top_k
        self.activation = _activation_of(config.activation_fn)
        self.group: ExpertGroup | None = None

    def attach(self, group: ExpertGroup, name: str, headroom: int) -> None:
        self.group, self.tag, self.headroom = group, layer_tag(name), headroom

    def _init_self_buffers(self, **_: Any) -> None:
        """It has none, and no dispatcher."""

    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """torchtitan's sharding rules know the arguments by these names."""
        if self.group is None:
            raise RuntimeError("these experts get their group from torchtitan's Trainer; build the model through it")
        # Under every policy, since a second run would repeat the communication. `_saved_rows` is what saves memory.
        saved = remat.region(self._sum_over_experts, self.remat_region_name("mega_moe"), recompute=False)
        return saved(x_TD, topk_expert_ids_TK, topk_scores_TK, padding_mask_T)

    def _sum_over_experts(self, x: Tensor, ids: Tensor, weights: Tensor, padding: Tensor | None) -> Tensor:
        if padding is not None:  # Padding tokens are all alike, and would crowd a few experts.
            ids = ids.masked_fill(padding[:, None], -1)
        with spmd.no_typecheck():  # The parameters' types belong to another mesh than the tokens'.
            gate_up, down = (local_matrix(linear.weight, dtype=torch.bfloat16) for linear in (self.w13, self.w2))
            gate_up_bias, down_bias = (
                linear.bias.flatten(1).bfloat16() if isinstance(linear, GptOssGroupedLinear) else None
                for linear in (self.w13, self.w2)
            )
        return mega_moe(
            x.bfloat16(),
            ids,
            weights,
            gate_up,
            down,
            self.group,
            activation=self.activation,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            saved_rows=self._saved_rows(),
            headroom=self.headroom,
            tag=self.tag,
        ).to(x.dtype)

    def _saved_rows(self) -> int | None:
        """None are kept where the job's policy recomputes the stock module's pre-activations."""
        checkpointed = self.w13.remat_region_name("grouped_mm") != "grouped_mm"  # A policy qualifies the names.
        return 0 if checkpointed and self.w13.remat_should_recompute("grouped_mm") else None


def _activation_of(config: Any) -> SwiGLU:
    kind = config._owner
    if kind is activation.SwiGLU or (kind.__module__, kind.__name__) == _TRITON_SWIGLU:
        return SwiGLU()
    if kind is activation.ClampedSwiGLU:
        return SwiGLU(alpha=config.swiglu_alpha, limit=config.swiglu_limit, up_offset=1.0)
    raise ValueError(
        f"torch_ep has no {kind.__name__}; set activation_fn to SwiGLU or ClampedSwiGLU, or leave with_torch_ep out"
    )
