"""One plan serves calls with other addresses and sizes, and no address that it binds is freed or misaligned."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_ep
from tests.contract._kit import assert_same_bits, step
from torch_ep.backends.cuda.plans import fused
from torch_ep.backends.cuda.runtime import graphs
from torch_ep.testing import capture, reference_moe

pytestmark = pytest.mark.gpu

SIZES = {"num_experts": 4, "top_k": 2, "hidden": 128, "backend": "cuda"}


def _layer(tokens=20):
    shapes = (tokens, 128), (4, 128, 128), (4, 128, 64)
    x, gate_up, down = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 4 for shape in shapes)
    return x, torch.randint(4, (tokens, 2), device="cuda"), torch.rand(tokens, 2, device="cuda"), gate_up, down


def _is_right(y, layer):
    exact = reference_moe(*layer)
    return torch.dist(y.double(), exact) < 0.01 * exact.norm()


def _tensors(layer):
    return dict(zip(("x", "ids", "weights", "gate_up", "down"), layer, strict=True), grad=torch.randn_like(layer[0]))


def test_one_plan_serves_new_addresses_and_token_counts(monkeypatch):
    planned, forward = [], fused.forward
    monkeypatch.setattr(fused, "forward", lambda *args: planned.append(1) or forward(*args))
    layers = [_layer(tokens) for tokens in range(113, 129)]
    with torch_ep.ExpertGroup(**SIZES, max_tokens=1000) as group:
        outputs = [torch_ep.mega_moe(*layer, group) for layer in layers]
    assert len(planned) == 1
    assert all(map(_is_right, outputs, layers))


@pytest.mark.parametrize("grouped", [False, True])
def test_the_same_bits_on_any_thread_and_stream_and_in_a_graph(grouped):
    layer = _layer()
    with torch_ep.ExpertGroup(**SIZES, max_tokens=20) as group:

        def call():
            return torch_ep.mega_moe(*layer, group if grouped else None)

        wanted = call().cpu()
        assert wanted.any()
        with ThreadPoolExecutor(4) as pool:  # Its threads have no CUDA context yet.
            assert all(torch.equal(y.cpu(), wanted) for y in pool.map(lambda _: call(), range(200)))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert all(torch.equal(call().cpu(), wanted) for _ in range(3))
        assert torch.equal(call().cpu(), wanted)
        replay = capture(lambda: [call().clone() for _ in range(4)])
        assert all(torch.equal(y.cpu(), wanted) for y in replay())

        layer[4].mul_(2)
        assert torch.equal(call().cpu(), 2 * wanted)
        group.check()


def test_too_many_tokens_are_refused_every_time():
    layer = _layer()
    with torch_ep.ExpertGroup(**SIZES, max_tokens=19) as group:
        for _ in range(4):
            assert torch_ep.mega_moe(*layer, group).cpu().isnan().all()
            with pytest.raises(torch_ep.CapacityError, match="passed 20 tokens to mega_moe"):
                group.check()
            group.reset()


def test_headroom_must_leave_an_sm():
    with pytest.raises(ValueError, match="headroom"):
        torch_ep.mega_moe(*_layer(), headroom=10_000)


@pytest.mark.parametrize("freed", range(5))
@pytest.mark.parametrize("is_view", [False, True])
def test_freed_storage_is_refused(freed, is_view):
    layer = list(_layer())
    good = layer[freed]
    layer[freed] = torch.stack([good, good])[1] if is_view else good.clone()
    layer[freed].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        torch_ep.mega_moe(*layer)
    layer[freed] = good
    assert _is_right(torch_ep.mega_moe(*layer), layer)


@pytest.mark.parametrize("path", ["fused", "routed"])
def test_saved_tensors_that_come_back_one_element_into_a_buffer(path):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    tensors = _tensors(_layer())
    with torch_ep.ExpertGroup(**SIZES, max_tokens=20) as group:
        wanted = step(group, tensors, path=path)
        with torch.autograd.graph.saved_tensors_hooks(shifted, lambda tensor: tensor):
            assert_same_bits(step(group, tensors | {"grad": shifted(tensors["grad"])}, path=path), wanted)
        group.check()


def test_a_graph_keeps_the_workspace_of_a_closed_group_until_it_goes():
    layer, group = _layer(), torch_ep.ExpertGroup(**SIZES, max_tokens=20)
    replay = capture(lambda: torch_ep.mega_moe(*layer, group))
    held = [weakref.ref(group._backend.workspace), weakref.ref(group._backend._kept[0])]
    group.close()
    group = None
    gc.collect()
    others = [torch.full((size,), 255, dtype=torch.uint8, device="cuda") for size in (8, 512, 4096) for _ in range(64)]
    assert all(each() is not None for each in held)
    assert _is_right(replay(), layer)
    assert all((other == 255).all() for other in others)

    replay = None
    for _ in range(500):  # CUDA tells of a graph's end from a thread of its own.
        gc.collect(0)
        torch.cuda._sleep(10**7)
        torch.cuda.synchronize()
        graphs.release_unused()
        if held[0]() is None:
            break
    assert held[0]() is None
