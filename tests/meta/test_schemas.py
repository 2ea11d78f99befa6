# ruff: noqa: E501
"""Schemas are saved in exported programs. A change here must only append arguments that have defaults."""

import ast
import sys
from pathlib import Path

import torch
from expecttest import assert_expected_inline

import torch_ep.meta


def test_schemas():
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("ep::"))
    schemas = "\n".join(str(getattr(torch.ops.ep, name[4:]).default._schema) for name in names)
    assert_expected_inline(
        schemas,
        """\
ep::_combine_backward(Tensor tokens, Tensor[] handle, str group, SymInt headroom, SymInt tag=0, SymInt serial=0) -> Tensor
ep::_count(Tensor x, Tensor expert_ids, Tensor expert_weights, str group, int local_experts, SymInt headroom, int align, SymInt tag=0) -> Tensor
ep::_dispatch_backward(Tensor rows, Tensor weights, Tensor[] handle, str group, SymInt headroom, SymInt tag=0, SymInt serial=0) -> (Tensor x, Tensor expert_weights)
ep::_dispatch_fp8(Tensor data, Tensor scales, Tensor expert_ids, Tensor expert_weights, str group, int local_experts, SymInt capacity, SymInt headroom, int align, Tensor? anchor) -> (Tensor scales, Tensor data, Tensor weights, Tensor counts, Tensor offsets, Tensor origins, Tensor slots)
ep::_dispatch_quantized(Tensor data, Tensor scales, Tensor expert_ids, Tensor expert_weights, str group, int local_experts, SymInt capacity, SymInt headroom, int align, Tensor? anchor, Tensor? source=None, SymInt tag=0, SymInt serial=0) -> (Tensor scales, Tensor data, Tensor weights, Tensor counts, Tensor offsets, Tensor origins, Tensor slots, Tensor source)
ep::_mega_moe_backward(Tensor grad, Tensor saved, bool[] needs, Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, Tensor down, str? group=None, SymInt headroom=2, SymInt? saved_rows=None, Tensor? anchor=None, Tensor? up=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, bool interleaved=False, str activation="swiglu", float alpha=1., float? limit=None, float up_offset=0., Tensor? gate_up_scales=None, Tensor? up_scales=None, Tensor? down_scales=None, SymInt tag=0, SymInt serial=0, Tensor? gate_up_lora_a=None, Tensor? gate_up_lora_b=None, float gate_up_lora_scale=1., Tensor? down_lora_a=None, Tensor? down_lora_b=None, float down_lora_scale=1., bool fp8_activations=False) -> (Tensor? x, Tensor? weights, Tensor? gate_up, Tensor? down, Tensor? gate_up_bias, Tensor? down_bias, Tensor? gate_up_lora_a, Tensor? gate_up_lora_b, Tensor? down_lora_a, Tensor? down_lora_b)
ep::_mega_moe_backward_into(Tensor(a!)? gate_up_sum, Tensor(b!)? down_sum, Tensor(c!)? memo, Tensor grad, Tensor saved, bool[] needs, Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, Tensor down, str? group=None, SymInt headroom=2, SymInt? saved_rows=None, Tensor? anchor=None, Tensor? up=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, bool interleaved=False, str activation="swiglu", float alpha=1., float? limit=None, float up_offset=0., Tensor? gate_up_scales=None, Tensor? up_scales=None, Tensor? down_scales=None, SymInt tag=0, SymInt serial=0, Tensor? gate_up_lora_a=None, Tensor? gate_up_lora_b=None, float gate_up_lora_scale=1., Tensor? down_lora_a=None, Tensor? down_lora_b=None, float down_lora_scale=1., bool fp8_activations=False) -> (Tensor? x, Tensor? weights, Tensor? gate_up, Tensor? down, Tensor? gate_up_bias, Tensor? down_bias, Tensor? gate_up_lora_a, Tensor? gate_up_lora_b, Tensor? down_lora_a, Tensor? down_lora_b)
ep::_refuse_scale_gradient(Tensor grad) -> Tensor
ep::_take_counts(Tensor like, str group, int local_experts) -> Tensor
ep::combine(Tensor rows, Tensor[] handle, str group, SymInt headroom=2, Tensor? weights=None, Tensor? anchor=None, SymInt tag=0, SymInt serial=0) -> Tensor
ep::dispatch(Tensor x, Tensor expert_ids, Tensor expert_weights, str group, int local_experts, SymInt capacity, SymInt headroom=2, int align=1, Tensor? anchor=None, SymInt tag=0, SymInt serial=0) -> (Tensor rows, Tensor weights, Tensor counts, Tensor offsets, Tensor origins, Tensor slots)
ep::mega_moe(Tensor x, Tensor expert_ids, Tensor expert_weights, Tensor gate_up, Tensor down, str? group=None, SymInt headroom=2, SymInt? saved_rows=None, Tensor? anchor=None, Tensor? up=None, Tensor? gate_up_bias=None, Tensor? down_bias=None, bool interleaved=False, str activation="swiglu", float alpha=1., float? limit=None, float up_offset=0., Tensor? gate_up_scales=None, Tensor? up_scales=None, Tensor? down_scales=None, SymInt tag=0, SymInt serial=0, Tensor? gate_up_lora_a=None, Tensor? gate_up_lora_b=None, float gate_up_lora_scale=1., Tensor? down_lora_a=None, Tensor? down_lora_b=None, float down_lora_scale=1., bool fp8_activations=False) -> (Tensor y, Tensor saved)
ep::rail_barrier(Tensor like, str group, int tag=0, SymInt serial=0) -> ()""",
    )


def test_meta_imports_only_torch():
    imported = set()
    for path in Path(torch_ep.meta.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                imported.add("." * node.level + (node.module or ""))
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"torch"}
