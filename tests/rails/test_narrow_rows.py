"""Rows may be narrower than the group's `hidden`, as FP8 tokens are."""

from tests.contract._kit import assert_same_bits, make
from tests.contract._setups import Setup, over
from tests.quantized.test_dispatch import _both_ways


@over([Setup(backend, "phases", 4, device, 2) for backend, device in (("collective", "cpu"), ("cuda", "cuda"))])
def test_fp8_tokens_cross_domains(on):
    for fp8, plain in on(_both_ways, make(on, hidden=400, inner=8), {"capacity": 1200}):
        assert plain["y"].any()
        assert_same_bits(fp8, plain)
