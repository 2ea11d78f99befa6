"""The sort, on either side of the sizes at which it takes more blocks or another kernel."""

import pytest
import torch

import torch_ep

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("experts", [3, 128, 1024])
def test_rows_are_in_stable_order(experts):
    torch.manual_seed(0)
    with torch_ep.ExpertGroup(num_experts=experts, top_k=1, hidden=8, max_tokens=300_000, backend="cuda") as group:
        for tokens in (1, 256, 257, 4097, 8192, 8193, 300_000):
            ids = torch.randint(-1, experts, (tokens, 1), device="cuda")
            x = torch.zeros(tokens, 8, device="cuda", dtype=torch.bfloat16)
            numbers = torch.arange(tokens, device="cuda", dtype=torch.float32)[:, None]
            ordered, order = ids.flatten().sort(stable=True)
            for dtype, headroom in ((torch.int64, 0), (torch.int32, 129)):
                routed = torch_ep.dispatch(x, ids.to(dtype), numbers, group, headroom=headroom)
                assert torch.equal(routed.weights.long(), order[ordered >= 0]), (tokens, headroom)
        group.check()
