"""Real plans, made with no GPU. L experts per rank, H hidden, I intermediate."""

import torch

import torch_ep
from torch_ep.backends._contract import Experts, Needs
from torch_ep.backends.cuda.operands import operands_of
from torch_ep.backends.cuda.plans import fused
from torch_ep.backends.cuda.plans.builder import Builder, Setting
from torch_ep.backends.cuda.plans.steps import Direct
from torch_ep.backends.cuda.runtime.structs import C
from torch_ep.backends.cuda.topology import ceil_div
from torch_ep.backends.rails._plans import Rail
from torch_ep.meta._activations import Activation

SMS = 130  # An H100's, less the default headroom.


def plan_of(planner, op, topology, *given, sms=SMS):
    builder = Builder(Setting(topology, op, torch.bfloat16, sms, C.kGemmShared))
    planner((Rail if topology.has_rail else Direct)(builder), *given)
    return builder.plan()


def layer_of(experts, hidden, intermediate, bits=16, ranks=(0, 0), biases=False):
    """`bits` is the format, and `ranks` are those of the adapters on `gate_up` and on `down`."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(experts, *shape, dtype=dtype, device="meta")

    tensors = {"up": None, "interleaved": False, "activation": Activation()}
    matrices = {"gate_up": (2 * intermediate, hidden), "down": (hidden, intermediate)}
    for (name, (lines, columns)), rank in zip(matrices.items(), ranks, strict=True):
        if bits == 16:
            tensors[name] = empty(lines, columns)
        elif bits == 8:
            tensors[name] = empty(lines, columns, dtype=torch.float8_e4m3fn)
            tensors[f"{name}_scales"] = empty(ceil_div(lines, 128), ceil_div(columns, 128), dtype=torch.float32)
        else:
            tensors[name] = empty(lines, columns // 2, dtype=torch.uint8)
            tensors[f"{name}_scales"] = empty(lines, columns // 32, dtype=torch.uint8)
        tensors[f"{name}_bias"] = empty(lines) if biases else None
        tensors[f"{name}_lora"] = torch_ep.LoRA(empty(rank, columns), empty(lines, rank)) if rank else None
    return operands_of(Experts(**tensors), torch.bfloat16).layer


def needs_of(layer, trained=True):
    """The gradients of x, the router's weights and the adapters, and if `trained` of all else that can have one."""
    matrices = trained and layer.variant.matrix_bits == 16
    return Needs(
        x=True,
        weights=True,
        **dict.fromkeys(("gate_up", "down"), matrices),
        **{name: trained and layer.has(name) for name in ("gate_up_bias", "down_bias")},
        **{factor.name: True for each in layer.adapters if each for factor in (each.a, each.b)},
    )


def forward_plan(topology, layer, tokens, top_k, sms=SMS, trained=True):
    shapes = fused.Shapes(layer, tokens, top_k, wide_ids=True, wide_weights=True)
    return plan_of(fused.forward, C.kMegaMoe, topology, shapes, trained and layer.variant.matrix_bits == 16, sms=sms)


def backward_plan(topology, layer, tokens, top_k, sms=SMS, trained=True, saved_all=False):
    shapes = fused.Shapes(layer, tokens, top_k, wide_ids=True, wide_weights=True)
    needs = needs_of(layer, trained)
    return plan_of(fused.backward, C.kMegaMoeBackward, topology, shapes, needs, (), saved_all, sms=sms)


def launch_of(plan, kernel):
    """Its one launch of a kernel whose name begins so, or None."""
    found = [launch for launch in plan.launches if launch.kernel.startswith(kernel)]
    assert len(found) <= 1
    return found[0] if found else None


def launches_by(group, kernel):
    """The launches of that kernel in the plans that the group has made for `mega_moe`."""
    plans = [each[0].plan for each in group._backend._programs.values() if isinstance(each, tuple)]
    return [launch for plan in plans if (launch := launch_of(plan, kernel))]
