"""Tiny FP8 and MXFP4 checkpoints against twins that hold the same values as floats."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import torch_ep
from tests.integrations._models import (
    SameRouting,
    build,
    experts_of,
    fused,
    greedy,
    load,
    load_sharded,
    newest,
    register,
    spread,
    tokens,
    transformers,
)
from tests.training import _model as m
from torch_ep.integrations.transformers import group_of

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
CHECKPOINTS = {
    "fp8": ("qwen3_moe", {"moe_intermediate_size": 128}, FP8),
    "mxfp4": ("gpt_oss", {"swiglu_limit": 1.5}, {"quant_method": "mxfp4"}),
}
# FP8 experts round tokens and activations to 3 bits, each by up to 1/16. MXFP4 ones only round as bfloat16 does.
TOLERANCES = {("fp8", "cpu"): 0.06, ("fp8", "cuda"): 0.08, ("mxfp4", "cpu"): 1e-5, ("mxfp4", "cuda"): 0.04}


def write(folder, format, **changes):
    """The checkpoint goes to folder/quantised, as the hub has them, and its twin to folder/twin."""
    family, sizes, quantization = CHECKPOINTS[format]
    model = build(family, **sizes | changes)
    for layer in model.model.layers:
        # Sharp attention amplifies bfloat16's rounding, whoever computes the experts, and would hide their errors.
        layer.self_attn.q_proj.weight.data /= 8
    for name in "quantised", "twin":
        model.save_pretrained(folder / name)
    stored, twin = {}, load_file(folder / "twin/model.safetensors")
    for name, tensor in twin.items():
        if format == "fp8" and name.endswith("_proj.weight"):
            rounded = torch_ep.quantize(tensor[None], "fp8")
            stored |= {name: rounded.data[0], f"{name}_scale_inv": rounded.scales[0]}
            twin[name] = torch_ep.dequantize(rounded)[0]
        elif format == "mxfp4" and re.search(r"experts\.\w+_proj$", name):
            rounded = torch_ep.quantize(tensor.mT, "mxfp4")
            stored[f"{name}_blocks"] = rounded.data.view(torch.uint8).unflatten(-1, (-1, 16))
            stored[f"{name}_scales"] = rounded.scales.view(torch.uint8)
            twin[name] = torch_ep.dequantize(rounded).mT.contiguous()
        else:
            stored[name] = tensor
    save_file(stored, folder / "quantised/model.safetensors", {"format": "pt"})
    save_file(twin, folder / "twin/model.safetensors", {"format": "pt"})
    config = folder / "quantised/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": quantization}))


def logits_and_gradient(model, ids):
    embedded = []
    with model.model.layers[0].register_forward_pre_hook(lambda _, args: embedded.append(args[0])):
        logits = model(ids).logits.float()
    embedded[0].retain_grad()
    logits.square().mean().backward()
    return logits, embedded[0].grad.float()


def matches_its_twin(rank, device, folder, format, route):
    dtype, ids = m.DTYPES[device], tokens(0 if route == "tp" else rank, device)
    register()
    if route in ("fsdp", "tp"):
        sizes = {"fsdp_size": 2} if route == "fsdp" else {"tp_size": 2, "tp_plan": {}}
        model = load_sharded(folder / "quantised", dtype, ep_size=2, **sizes)
    else:
        model = load(folder / "quantised", dtype, experts_implementation="torch_ep").to(device)
        if route == "parallelize":
            spread(model, device, fsdp=False)
    twin = load(folder / "twin", experts_implementation="eager").to(device)

    with SameRouting() as routing:
        expected = logits_and_gradient(twin, ids)
    with SameRouting(routing.choices):
        seen = logits_and_gradient(model, ids)
    for ours, exact, factor in zip(seen, expected, (1, 2), strict=True):  # The gradient passes each layer twice.
        assert (ours - exact).norm() <= factor * TOLERANCES[format, device] * exact.norm()
    assert None not in fused(model)
    assert greedy(model, ids, 2).shape[1] == ids.shape[1] + 2

    for experts, plain in zip(experts_of(model), experts_of(twin), strict=True):
        held = (
            getattr(each, "_local_tensor", each) for name, each in experts.state_dict().items() if "bias" not in name
        )
        values = (plain.gate_up_proj.numel() + plain.down_proj.numel()) // (1 if route == "alone" else 2)
        assert sum(each.nbytes for each in held) <= values * {"fp8": 1.001, "mxfp4": 17 / 32}[format]

    model.save_pretrained(folder / "saved")
    saved, stored = (load_file(folder / name / "model.safetensors") for name in ("saved", "quantised"))
    assert saved.keys() == stored.keys()
    for name in filter(lambda name: "experts" in name and "bias" not in name, stored):
        assert torch.equal(saved[name].flatten().view(torch.uint8), stored[name].flatten().view(torch.uint8))
    if route != "alone":
        group_of(model).close()


@pytest.mark.parametrize(
    "route", ["alone", "parallelize", pytest.param("fsdp", marks=newest), pytest.param("tp", marks=newest)]
)
@pytest.mark.parametrize("format", CHECKPOINTS)
@pytest.mark.parametrize("device", m.DEVICES)
def test_experts_stay_quantised_and_match_their_twin(ranks, tmp_path, device, format, route):
    write(tmp_path, format)
    if route == "alone":
        matches_its_twin(0, device, tmp_path, format, route)
    else:
        ranks(matches_its_twin, 2, device, tmp_path, format, route, device=device)


def test_quantised_experts_with_an_activation_that_the_kernel_lacks(tmp_path):
    register()
    write(tmp_path, "fp8", hidden_act="relu")
    model, ids = load(tmp_path / "quantised", experts_implementation="torch_ep"), tokens(0, "cpu")
    torch.testing.assert_close(model(ids).logits, load(tmp_path / "twin")(ids).logits, rtol=1e-4, atol=1e-4)
    assert fused(model) == {None}


def test_what_fp8_cannot_do_is_refused(tmp_path):
    register()
    write(tmp_path, "fp8")
    model = load(tmp_path / "quantised", experts_implementation="torch_ep").to(torch.bfloat16)
    with pytest.raises(ValueError, match=r"an FP8 layer was cast to torch\.bfloat16"):
        model(tokens(0, "cpu"))

    config = transformers.AutoConfig.from_pretrained(tmp_path / "quantised")
    config.quantization_config["weight_block_size"] = [64, 64]
    with pytest.raises(ValueError, match=r"weight_block_size=.64, 64.*dequantize=True"):
        load(tmp_path / "quantised", config=config, experts_implementation="torch_ep")

    write(tmp_path, "fp8", moe_intermediate_size=96)
    with pytest.raises(ValueError, match="would span gate and up"):
        load(tmp_path / "quantised", experts_implementation="torch_ep")


@pytest.mark.parametrize("format", CHECKPOINTS)
def test_dequantising_on_request_is_left_to_transformers(tmp_path, format):
    pytest.importorskip("accelerate")
    register()
    write(tmp_path, format)
    request = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}[format](dequantize=True)
    model = load(tmp_path / "quantised", quantization_config=request, experts_implementation="torch_ep")
    # transformers 5.17 gives MXFP4 as bfloat16, which holds it exactly.
    torch.testing.assert_close(model.float().state_dict(), load(tmp_path / "twin").state_dict())


def test_adapters_train_beside_quantised_experts(tmp_path):
    peft = pytest.importorskip("peft")
    register()
    write(tmp_path, "fp8")
    ids, seen = tokens(0, "cpu"), []
    for name in "quantised", "twin":
        model = load(tmp_path / name, experts_implementation="torch_ep")
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
        with SameRouting(seen[0][0] if seen else None) as routing:
            model(input_ids=ids, labels=ids).loss.backward()
        seen.append(
            (routing.choices, torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad]))
        )
    assert torch.cosine_similarity(seen[0][1], seen[1][1], dim=0) > 0.98
