import math

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, distribute_tensor

import torch_ep
from tests.training import _model as m


def set_gradient(parameter, whole):
    parameter.grad = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)


def clip(rank, device, shape):
    model = m.Model()
    with m.spread(model, device, shape):
        for order, expected in (2, 5), (1, 7), (math.inf, 4):
            for parameter in model.parameters():
                set_gradient(parameter, torch.zeros(parameter.shape))
            for parameter, value in (model.first.weight, 3), (model.blocks[1].experts.down_proj, -4):
                whole = torch.zeros(parameter.shape)
                whole.view(-1)[-1] = value
                set_gradient(parameter, whole)
            norm = torch_ep.clip_grad_norm_(model.parameters(), 1.0, order)
            assert type(norm) is torch.Tensor
            assert norm.item() == pytest.approx(expected)
            assert m.whole(model.first.weight.grad).max() == pytest.approx(3 / expected, rel=1e-5)
            assert m.whole(model.blocks[1].experts.down_proj.grad).min() == pytest.approx(-4 / expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 2, 2), (2, 1, 2)], ids=str)
@pytest.mark.parametrize("device", m.DEVICES)
def test_dense_norm_3_and_expert_norm_4_make_5_on_every_rank(ranks, device, shape):
    m.on_ranks(ranks, clip, device, shape)


def like_stock(rank, device, order, max_norm):
    model = m.Model(experts=2)  # the router's two rows leave two ranks an empty shard
    with m.spread(model, device, (1, 2, 2)):
        model(*m.batch(rank, 8, device, experts=2)).backward()
        plain, partial = torch.zeros(3), DTensor.from_local(torch.zeros(3), m.mesh_of(device, (4,), ("ep",)))
        plain.grad = torch.ones(3)
        partial.grad = DTensor.from_local(torch.full([3], float(rank)), partial.device_mesh, [Partial()])
        parameters = [*model.parameters(), plain, partial]
        twins = [m.whole(parameter) for parameter in parameters]
        for twin, parameter in zip(twins, parameters, strict=True):
            twin.grad = m.whole(parameter.grad)
        norm = torch_ep.clip_grad_norm_(iter(parameters), max_norm, order)
        torch.testing.assert_close(norm, torch.nn.utils.clip_grad_norm_(twins, max_norm, order))
        torch.testing.assert_close([m.whole(parameter.grad) for parameter in parameters], [twin.grad for twin in twins])


@pytest.mark.parametrize(("order", "max_norm"), [(2, 0.1), (2, 1e9), (3, 0.1), (math.inf, 0.1)])
def test_it_equals_stock_clipping_of_whole_gradients(ranks, order, max_norm):
    m.on_ranks(ranks, like_stock, "cpu", order, max_norm)


def test_one_tensor_no_gradients_and_bad_arguments():
    weight = torch.zeros(4, dtype=torch.float16)
    assert torch_ep.clip_grad_norm_([weight], 1.0) == 0
    weight.grad = torch.full_like(weight, 40000)
    assert torch_ep.clip_grad_norm_(weight, 80000.0) == 80000  # more than float16 holds
    with pytest.raises(ValueError, match=r"norm_type must be positive or inf, got 0\.0"):
        torch_ep.clip_grad_norm_(weight, 1.0, 0)
    with pytest.raises(ValueError, match=r"max_norm must be at least 0, got -1\.0"):
        torch_ep.clip_grad_norm_(weight, -1)
