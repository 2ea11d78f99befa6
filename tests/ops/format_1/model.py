"""The model that torch_ep 0.1.0 exported as `program.pt2`, under torch 2.11. It calls every op, with every option."""

import torch

import torch_ep

H, INNER, E = 32, 32, 2


def group():
    return torch_ep.ExpertGroup(num_experts=E, top_k=2, hidden=H, max_tokens=64, device="cpu", name="format 1")


def values(*shape):
    """The same on every version of torch, which a generator does not promise."""
    return (torch.arange(torch.Size(shape).numel()).double().square() % 1009 / 2018 - 0.25).float().view(shape)


def inputs(tokens):
    return 4 * values(tokens, H), torch.arange(2 * tokens).view(tokens, 2) % (E + 1) - 1, values(tokens, 2) + 1


class Model(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        self.gate_up, self.down = torch.nn.Parameter(values(E, 2 * INNER, H)), torch.nn.Parameter(values(E, H, INNER))
        self.gate_up_bias, self.down_bias = torch.nn.Parameter(values(E, 2 * INNER)), torch.nn.Parameter(values(E, H))
        for kind in "fp8", "mxfp4":
            data, scales = torch_ep.quantize(values(E, H, INNER), kind)
            self.register_buffer(f"{kind}_data", data.view(torch.uint8))
            self.register_buffer(f"{kind}_scales", scales if kind == "fp8" else scales.view(torch.uint8))

    def forward(self, x, ids, weights):
        group, routing = self.group, (x, ids, weights)
        routed = torch_ep.dispatch(*routing, group, align=4, headroom=3)
        torch_ep.rail_barrier(group, tag=2)
        parts = [torch_ep.combine(routed.rows.sin(), routed.handle, group, weights=routed.weights, headroom=4)]
        routed = torch_ep.dispatch(torch_ep.quantize(x.detach(), "fp8"), ids, weights, group, capacity=ids.numel())
        parts.append(torch_ep.combine(torch_ep.dequantize(routed.rows), routed.handle, group))
        parts.append(torch_ep.mega_moe(*routing, self.gate_up, self.down, activation=torch_ep.GeGLU()))
        options = {"activation": torch_ep.SwiGLU(1.702, 0.5, 1.0), "interleaved": True, "saved_rows": 3, "headroom": 5}
        biases = {"gate_up_bias": self.gate_up_bias, "down_bias": self.down_bias}
        parts.append(torch_ep.mega_moe(*routing, self.gate_up, self.down, group, **options, **biases))
        for pair in (self.fp8_data, self.fp8_scales), (self.mxfp4_data, self.mxfp4_scales):
            matrix = torch_ep.Quantized(*pair)
            parts.append(torch_ep.mega_moe(*routing, (matrix, matrix), matrix, group))
        return torch.stack(parts)
