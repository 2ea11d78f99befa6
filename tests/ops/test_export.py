"""`torch.export`: dynamic T, saving, and running in a new process."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_ep
from tests.ops.format_1 import model as format_1

NEW_PROCESS = """
import sys
import torch
import torch_ep

model = torch.export.load(sys.argv[1]).module()
cases = torch.load(sys.argv[2])
try:
    model(*cases[0][0])
except ValueError as error:
    print(error)
with torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=16, max_tokens=64, device="cpu", name="g"):
    print([torch.equal(model(*inputs), wanted) for inputs, wanted in cases])
"""


class Model(torch.nn.Module):
    def __init__(self, group, experts):
        super().__init__()
        self.group = group
        self.gate_up, self.down = map(torch.nn.Parameter, experts)

    def forward(self, x, ids, weights):
        torch_ep.dispatch(x, ids, weights, self.group, capacity=ids.numel())  # Unused, but peers expect it.
        routed = torch_ep.dispatch(x, ids, weights, self.group, align=4)
        torch_ep.rail_barrier(self.group, tag=2)
        x = torch_ep.combine(routed.rows.sin(), routed.handle, self.group, weights=routed.weights)
        activation = torch_ep.SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)
        return torch_ep.mega_moe(x, ids, weights, self.gate_up, self.down, self.group, activation=activation)


def export(model, inputs, strict=False):
    dynamic = {0: torch.export.Dim("T")}
    return torch.export.export(model, tuple(inputs), dynamic_shapes=[dynamic] * 3, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_export_and_decomposition_keep_every_op(group, routing, experts, trace, strict):
    model, inputs = Model(group, experts), routing(9)
    program = export(model, routing(5), strict)
    assert group.expert_load.sum() == 0
    wanted, eager_calls = trace(model, *inputs)
    for each in (program, program.run_decompositions()):
        got, calls = trace(each.module(), *inputs)
        assert calls == eager_calls and len(calls) == 6
        assert torch.equal(got, wanted)


def test_a_saved_program_runs_in_a_new_process_that_has_the_group(group, routing, experts, tmp_path):
    group.world_size = 2  # A group with peers must leave no anchor in the program.
    model = Model(group, experts)
    program = export(model, routing(5))
    assert not program.constants
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save([(inputs, model(*inputs)) for inputs in map(routing, [5, 33, 1, 0])], tmp_path / "cases.pt")
    command = [sys.executable, "-c", NEW_PROCESS, tmp_path / "model.pt2", tmp_path / "cases.pt"]
    result = subprocess.run(command, cwd=torch_ep.__path__[0] + "/..", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    missing, matches = result.stdout.splitlines()
    assert "no ExpertGroup named 'g'" in missing
    assert matches == str([True] * 4)


def test_a_program_of_format_1_runs_and_trains():
    program = torch.export.load(Path(format_1.__file__).with_name("program.pt2"))
    with format_1.group() as group:
        results = []
        for model in format_1.Model(group), program.module():
            x, ids, weights = format_1.inputs(9)
            y = model(x.requires_grad_(), ids, weights.requires_grad_())
            results.append((y, torch.autograd.grad(y.sum(), [x, weights, model.gate_up, model.down_bias])))
        torch.testing.assert_close(*results)
        with torch.no_grad():
            torch.testing.assert_close(program.run_decompositions().module()(x, ids, weights), y)
