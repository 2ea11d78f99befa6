"""What adapters add to a fused plan. `csrc/layout/params.cuh` explains terms, factors and slices."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch_ep.backends._contract import Needs
from torch_ep.backends.cuda.config import Variant
from torch_ep.backends.cuda.plans.builder import Builder
from torch_ep.backends.cuda.plans.experts import Adapter, Factor, Layer, Stack
from torch_ep.backends.cuda.plans.plan import Fields, Map, Number, Value, named
from torch_ep.backends.cuda.plans.steps import scalars
from torch_ep.backends.cuda.runtime.structs import C, declarations
from torch_ep.backends.cuda.topology import ceil_div

A = declarations("adapters/params.cuh")
_BOX_BYTES = C.kBox * C.kSliceRanks * 2  # of a packed factor: one slice of a box of features


class _Term(NamedTuple):
    adapter: Adapter
    narrowing: Factor
    widening: Factor | None  # None where only a gradient needs the narrowed rows
    map: int  # of the rows that it narrows

    @property
    def slices(self) -> int:
        return ceil_div(self.adapter.rank, C.kSliceRanks)


def _terms(layer: Layer, backward: bool, needs: Needs | None = None) -> dict[int, _Term]:
    """By `TermName`. With no `needs`, a backward has all that any could have."""
    first, second = layer.adapters
    terms = {}
    if first:
        terms[C.kIntoGateUp] = _Term(first, first.a, first.b, C.kTokenRing)
        if backward:
            terms[C.kFromGateUp] = _Term(first, first.b, first.a, C.kHiddenRing)
    if second:
        if not backward:
            terms[C.kIntoDown] = _Term(second, second.a, second.b, C.kHiddenRing)
        else:
            if needs is None or needs.down_lora_b:  # That gradient takes the activations times their router weights.
                terms[C.kIntoDown] = _Term(second, second.a, None, C.kWeightedRing)
            terms[C.kFromDown] = _Term(second, second.b, second.a, C.kGradRing)
    return terms


def _factors(variant: Variant, terms: dict[int, _Term]) -> Iterator[tuple[int, str, Fields]]:
    """Each term's name, a role, and the `Factor` in that role. They lie end to end in a packed expert."""
    offset, tile = 0, 2 * variant.box  # A stage of a narrowing is as deep as a tile is wide.
    for name, term in terms.items():
        for role in ("narrowing", "widening"):
            if (factor := getattr(term, role)) is None:
                continue
            boxes = ceil_div(factor.features, tile) * tile // C.kBox
            fields = factor._asdict() | {"rank": term.adapter.rank, "offset": offset, "boxes": boxes}
            fields["source"] = scalars(named(fields.pop("name")), fields.pop("wide"))
            if role == "widening":
                fields |= {"tile": tile, "paired": name == C.kIntoGateUp and variant.gated and not variant.interleaved}
            else:
                fields["fp4_order"] = variant.name == "forward_fp4"
            yield name, role, fields
            offset += term.slices * boxes * _BOX_BYTES


def _packed_bytes(variant: Variant, terms: dict[int, _Term]) -> int:
    return sum(terms[name].slices * fields["boxes"] for name, _, fields in _factors(variant, terms)) * _BOX_BYTES


def most_packed_bytes(layer: Layer) -> int:
    """Of one expert, in either direction."""
    return max(_packed_bytes(layer.variant._replace(backward=each), _terms(layer, each)) for each in (False, True))


class Adapters:
    """Making one packs the layer's adapters, once in a call."""

    def __init__(self, builder: Builder, layer: Layer, variant: Variant, needs: Needs | None = None) -> None:
        self._builder, self._variant, self._terms = builder, variant, _terms(layer, variant.backward, needs)
        self._factors = list(_factors(variant, self._terms))
        size = _packed_bytes(variant, self._terms)
        packed = builder.buffer("adapters", layer.experts * size)
        assert isinstance(packed, Value)
        self.stack = Stack(packed, size, 1, size, size)
        if builder.earlier_chunks:
            return
        params = {
            "factors": [fields for _, _, fields in self._factors],
            "packed": packed,
            "stride": size,
            "experts": layer.experts,
            "in_group": builder.topology.has_group,
        }
        blocks = ceil_div(layer.experts * size // _BOX_BYTES, C.kRoutingThreads // 32)
        builder.spread("pack_adapters", A.PackAdaptersParams, params, blocks)

    def terms(self, token_rows: int, activation_rows: int) -> list[Fields]:
        """The `Term`s, beside rings of tokens and of activations that have so many rows."""
        listed: list[Fields] = [{} for _ in range(C.kTerms)]
        for name, term in self._terms.items():
            rows = activation_rows if name == C.kIntoDown else token_rows
            ring = self._builder.buffer(f"low_ring_{C.TermName[name]}", rows * term.slices * C.kSliceRanks * 2)
            listed[name] = {
                "low_ring": ring,
                "slices": term.slices,
                "map": term.map,
                "stages": ceil_div(term.narrowing.features, 2 * self._variant.box),
                "scale": term.adapter.scale,
            }
        for name, role, fields in self._factors:
            listed[name][role] = fields["offset"]
        return listed

    def maps(self, terms: list[Fields], ring: Callable[..., Map | None], weighted: Number) -> dict[int, Map | None]:
        """What they add to a backward's. `ring(address, features, box_rows)` gives a ring's usual map."""
        maps = {C.kWeightedRing: ring(weighted, self._variant.intermediate)}
        for name, term in self._terms.items():
            low = ring(terms[name]["low_ring"], term.slices * C.kSliceRanks, C.kBox)
            maps[C.kLowDeep + name] = low and low._replace(shape=low.shape._replace(box_width=2 * C.kSliceRanks))
        return maps
