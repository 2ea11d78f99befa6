"""The line that docs/compile.md gives for caching compiled graphs."""

import os
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import torch
import torch_ep

{recipe}
shapes = (5, 16), (5, 2), (4, 48, 16), (4, 16, 24)
x, weights, gate_up, down = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
ids = torch.randint(4, (5, 2))
group = torch_ep.ExpertGroup(num_experts=4, top_k=2, hidden=16, max_tokens=8, device="cpu")
results = []
for layer in torch.compile(torch_ep.mega_moe, fullgraph=True), torch_ep.mega_moe:
    y = layer(x, ids, weights, gate_up, down, group)
    results.append((y, torch.autograd.grad(y.sum(), leaves)))
torch.testing.assert_close(*results, rtol=0, atol=0)
counts = torch._dynamo.utils.counters["inductor"]
print(counts["fxgraph_cache_hit"], "hits,", counts["fxgraph_cache_miss"], "misses")
"""


@pytest.mark.exhaustive
def test_a_new_process_finds_forward_and_backward_in_the_cache():
    (recipe,) = re.findall(r".*unsafe_marked_cacheable_functions.*", (ROOT / "docs/compile.md").read_text())
    command = [sys.executable, "-c", PROGRAM.format(recipe=recipe)]
    environment = {**os.environ, "TORCH_COMPILE_CACHE_KEY_TAG": uuid.uuid4().hex}  # An empty folder would be slow.
    for wanted in "0 hits, 2 misses\n", "2 hits, 0 misses\n":
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert result.stdout == wanted, result.stderr
