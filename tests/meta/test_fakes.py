"""The ops on the meta device, and on fake tensors. No group named "absent" exists, and no process group."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import torch_ep

T, H, INNER, L, K = 5, 16, 24, 4, 2
ep = torch.ops.ep


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def routing():
    return empty(T, H), empty(T, K, dtype=torch.int64), empty(T, K, dtype=torch.float32)


def layout(tensor):
    return tuple(tensor.shape), tensor.dtype


def test_dispatch_combine_and_barrier_forward_and_backward():
    x, ids, weights = routing()
    rows, row_weights, counts, offsets, *handle = ep.dispatch(x, ids, weights, "absent", L, 12)
    assert ep.rail_barrier(x, "absent", 15) is None
    y = ep.combine(rows, handle, "absent", weights=row_weights)
    y.sum().backward()
    assert [layout(tensor) for tensor in (rows, row_weights, counts, offsets, y, x.grad, weights.grad)] == [
        ((12, H), torch.bfloat16),
        ((12,), torch.float32),
        ((L,), torch.int64),
        ((L,), torch.int32),
        layout(x),
        layout(x),
        layout(weights),
    ]


@pytest.mark.parametrize("pair", [False, True])
def test_mega_moe_needs_no_set_up(pair):
    x, ids, weights = routing()
    gate_up = [empty(L, INNER, H), empty(L, INNER, H)] if pair else [empty(L, 2 * INNER, H)]
    down, biases = empty(L, H, INNER), {"gate_up_bias": empty(L, 2 * INNER), "down_bias": empty(L, H)}
    y = torch_ep.mega_moe(x, ids, weights, gate_up if pair else gate_up[0], down, **biases)
    assert y.is_meta and layout(y) == layout(x)
    leaves = [x, weights, *gate_up, down, *biases.values()]
    assert list(map(layout, torch.autograd.grad(y.sum(), leaves))) == list(map(layout, leaves))


@pytest.mark.parametrize(
    ("grad", "saved_rows", "kept"), [(True, None, T * K), (False, None, 0), (True, 3, 3), (True, 0, 0)]
)
def test_saved_rows_default_follows_grad_mode(grad, saved_rows, kept):
    with torch.set_grad_enabled(grad):
        _, saved = ep.mega_moe(*routing(), empty(L, 2 * INNER, H), empty(L, H, INNER), saved_rows=saved_rows)
    assert saved.shape == (kept, 2 * INNER) and not saved.requires_grad


def test_the_anchor_alone_keeps_no_rows():
    inputs = [tensor.detach() for tensor in (*routing(), empty(L, 2 * INNER, H), empty(L, H, INNER))]
    y, saved = ep.mega_moe(*inputs, "absent", anchor=empty(0))
    assert y.requires_grad and len(saved) == 0


@pytest.mark.parametrize("transposed", [False, True])
def test_a_gradient_has_the_strides_of_its_matrix(transposed):
    gate_up = empty(L, H, 2 * INNER).mT if transposed else empty(L, 2 * INNER, H)
    down = empty(L, INNER, H).mT if transposed else empty(L, H, INNER)
    gradients = torch.autograd.grad(torch_ep.mega_moe(*routing(), gate_up, down).sum(), [gate_up, down])
    assert [gradient.stride() for gradient in gradients] == [gate_up.stride(), down.stride()]


def test_fake_tensors_are_checked_too():
    with FakeTensorMode():
        x, ids, weights = torch.empty(T, H), torch.empty(T, K, dtype=torch.int64), torch.empty(T, K)
        assert ep.dispatch(x, ids, weights, "absent", L, 12)[0].shape == (12, H)
        with pytest.raises(ValueError, match=r"expert_ids must be \[T, K\] = \[5, 2\], got \[4, 2\]"):
            ep.dispatch(x, ids[:4], weights, "absent", L, 12)
