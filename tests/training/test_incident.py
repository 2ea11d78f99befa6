"""What kills kernels with a grid barrier: HSDP's collectives and a competitor take SMs, and there is no headroom."""

import pytest
import torch

from tests.training import _model as m

STEPS, BATCHES = 400, 8
HELD = (1, 2, 8, 66, 128)


def incident(rank, device):
    from torch_ep.testing._competitor import hold_sms

    model = m.Model(layers=1)
    batches = [m.uneven_batches(seed, device)[rank] for seed in range(BATCHES)]

    def step(number, disturb=lambda place: None):
        disturb(0)
        loss = model(*batches[number % BATCHES])
        disturb(1)
        loss.backward()
        bits = torch.cat([loss.detach().view(1), *(p.grad.to_local().flatten() for p in model.parameters())])
        model.zero_grad()
        return bits

    # Dense weights are gathered and reduce-scattered over ep, and all gradients all-reduced over the replicas.
    with m.spread(model, device, (2, 1, 2), headroom=0) as group:
        hold_sms(1, 0.001)  # loads its kernel, which must not happen while a barrier waits
        quiet = [step(number) for number in range(BATCHES)]
        group.check()
        assert all(bits.isfinite().all() and bits.any() for bits in quiet)
        differences = torch.zeros((), dtype=torch.int64, device=device)
        for number in range(STEPS):

            def disturb(place, number=number):
                # Each rank in its own rhythm, before forward or before backward.
                if (2 * number + place) % (11 + 2 * rank) == 0:
                    hold_sms(HELD[number % len(HELD)], 0.02)

            differences += (step(number, disturb) != quiet[number % BATCHES]).sum()
        group.check()
        return int(differences)


@pytest.mark.gpu
def test_400_steps_beside_nccl_and_a_competitor_give_the_bits_of_a_quiet_run(ranks):
    assert m.on_ranks(ranks, incident, "cuda") == [0] * m.RANKS
