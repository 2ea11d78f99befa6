"""Loads FP8 and MXFP4 checkpoints as they are stored. transformers' own quantizers would want kernels from the hub."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import finegrained_fp8
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from torch_ep._quantized import Quantized, dequantize
from torch_ep.integrations.transformers import _experts, _layout
from torch_ep.meta._quantized import FP8_BLOCK, MXFP4_BLOCK

_CURE = "load the model with quantization_config={}(dequantize=True)"


def chosen(config: Any, requested: Any) -> dict[str, type]:
    """The quantizers, by method, for a model with this config and the `quantization_config` that was passed."""
    if not _layout.is_requested(config) or getattr(requested, "dequantize", False):
        return {}
    return {"fp8": _Fp8Quantizer, "mxfp4": _Mxfp4Quantizer}


def _frozen(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=torch.uint8, device="meta"), requires_grad=False)


class Mxfp4Experts(nn.Module):
    """gpt-oss's experts, under the names and in the layout of its checkpoints."""

    has_gate, has_bias, is_transposed = True, True, False
    _apply_gate = GptOssExperts._apply_gate
    forward = _experts.forward

    def __init__(self, plain: Any) -> None:
        super().__init__()
        self.config, self.num_experts, self.alpha, self.limit = (
            plain.config,
            plain.num_experts,
            plain.alpha,
            plain.limit,
        )
        for name in _layout.matrix_names(self):
            experts, columns, rows = getattr(plain, name).shape
            setattr(self, f"{name}_blocks", _frozen(experts, rows, columns // MXFP4_BLOCK, MXFP4_BLOCK // 2))
            setattr(self, f"{name}_scales", _frozen(experts, rows, columns // MXFP4_BLOCK))
            setattr(self, f"{name}_bias", getattr(plain, f"{name}_bias"))


class _Mxfp4Quantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            raise ValueError("torch_ep runs checkpoints that are MXFP4 already; load this one without Mxfp4Config")

    def _process_model_before_weight_loading(self, model: nn.Module, **kwargs: Any) -> None:
        for name, module in list(model.named_modules()):
            if isinstance(module, GptOssExperts) and should_convert_module(
                name, self.quantization_config.modules_to_not_convert
            ):
                model.set_submodule(name, Mxfp4Experts(module))


class _Fp8Quantizer(FineGrainedFP8HfQuantizer):
    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        blocks, scheme = self.quantization_config.weight_block_size, self.quantization_config.activation_scheme
        if tuple(blocks or ()) != (FP8_BLOCK, FP8_BLOCK) or scheme != "dynamic":
            raise ValueError(
                f"torch_ep runs FP8 in blocks of {FP8_BLOCK} x {FP8_BLOCK} with dynamic activations, but got "
                f"weight_block_size={blocks} and activation_scheme={scheme!r}; {_CURE.format('FineGrainedFP8Config')}"
            )

    def _process_model_before_weight_loading(self, model: nn.Module, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, **kwargs)
        for name, module in model.named_modules():
            if isinstance(module, finegrained_fp8.FP8Experts):
                # Checkpoints count the blocks of gate and up apart, and transformers joins the two.
                if module.has_gate and module.down_proj.dtype != torch.int8 and module.intermediate_dim % FP8_BLOCK:
                    raise ValueError(
                        f"{name} has an intermediate size of {module.intermediate_dim}, so a block of {FP8_BLOCK} rows "
                        f"would span gate and up; {_CURE.format('FineGrainedFP8Config')}"
                    )
            elif isinstance(module, finegrained_fp8.FP8Linear):
                module.__class__ = Fp8GroupedLinear if hasattr(module, "n_groups") else Fp8Linear
                module.has_kernel, module.compute_dtype = _has_linear_kernel(), model.config.dtype
        _freeze(model)  # FSDP wants one dtype among the parameters that train.

    def _process_model_after_weight_loading(self, model: nn.Module, **kwargs: Any) -> nn.Module:
        _freeze(super()._process_model_after_weight_loading(model, **kwargs))  # The loader thaws every float.
        return model


def _freeze(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.element_size() == 1 or name.endswith("_scale_inv"):
            parameter.requires_grad_(False)


def _has_linear_kernel() -> bool:
    if not torch.cuda.is_available():
        return False
    try:
        finegrained_fp8.load_finegrained_fp8_kernel()
    except ImportError as error:
        _layout.announce(f"the FP8 layers outside the experts are dequantised for each call, which is slow: {error}")
        return False
    return True


class Fp8Linear(finegrained_fp8.FP8Linear):
    """A dense FP8 layer that also runs where transformers has no kernel for it."""

    has_kernel: bool
    compute_dtype: torch.dtype  # PEFT would otherwise round an adapter to the weight's dtype

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.dtype != torch.float8_e4m3fn:
            raise ValueError(
                f"an FP8 layer was cast to {self.weight.dtype}, which leaves out its scales; choose the dtype in "
                "from_pretrained, and use neither model.to(dtype) nor FSDP's mixed precision"
            )
        if self.has_kernel and input.is_cuda:
            return super().forward(input)
        return self._multiply(
            input, dequantize(Quantized(self.weight[None], self.weight_scale_inv[None]), input.dtype)[0]
        )

    def _multiply(self, input: Tensor, matrix: Tensor) -> Tensor:
        return nn.functional.linear(input, matrix, self.bias)


class Fp8GroupedLinear(Fp8Linear, finegrained_fp8.FP8GroupedLinear):
    """DeepSeek-V4's, which has a matrix for each of the input's groups."""

    def _multiply(self, input: Tensor, matrix: Tensor) -> Tensor:
        out = torch.einsum("...gi,goi->...go", input, matrix.unflatten(0, (self.n_groups, -1)))
        return out if self.bias is None else out + self.bias.view(self.n_groups, -1)
