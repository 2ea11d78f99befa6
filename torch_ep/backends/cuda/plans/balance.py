"""The stages that balancing adds to a fused plan. `csrc/layout/params.cuh` explains shelves, spares and inboxes.

L experts per rank, R ranks in a domain.
"""

import ctypes
import zlib
from collections.abc import Hashable, Iterable

from torch_ep.backends.cuda import prices
from torch_ep.backends.cuda.plans import adapters, experts
from torch_ep.backends.cuda.plans.builder import WORKSPACE, Builder
from torch_ep.backends.cuda.plans.experts import Layer, Stack
from torch_ep.backends.cuda.plans.plan import Fields, Map, Value
from torch_ep.backends.cuda.plans.steps import Sorted
from torch_ep.backends.cuda.runtime.structs import C, declarations
from torch_ep.backends.cuda.topology import Topology, aligned, ceil_div

B = declarations("balance/params.cuh")


def applies(topology: Topology, layer: Layer) -> bool:
    """The same on all ranks and in both directions, since they compare I, the format and r."""
    if not topology.spare_experts or layer.variant.intermediate > topology.intermediate:
        return False
    if _packed_bytes(dict(layer.stacks).values()) + adapters.most_packed_bytes(layer) > topology.loan_bytes:
        return False
    # Where the planner could never lend, it need not even be launched.
    rows = topology.ranks * topology.places * topology.top_k
    return rows - rows // topology.ranks > prices.prices_of(layer.variant).least


def _packed_bytes(stacks: Iterable[Stack]) -> int:
    return sum(aligned(stack.width * stack.lines) for stack in stacks)


class Balance:
    def __init__(self, builder: Builder, layer: Layer, owed_floats: int = 0) -> None:
        """`owed_floats` are one expert's gradients."""
        self._builder, self._layer, topology = builder, layer, builder.topology
        # A shelf or a spare holds an expert's tensors end to end, each with its lines end to end.
        self._offsets, self._packed_bytes = {}, 0
        for name, stack in layer.stacks:
            self._offsets[name] = self._packed_bytes
            self._packed_bytes += aligned(stack.width * stack.lines)
        self._inboxes = builder.offset("loans") + topology.most_loans * self._packed_bytes
        self._owed_floats = owed_floats
        self.loans = builder.buffer("loans", ctypes.sizeof(C.Loans))
        spares = builder.buffer("spares", topology.spare_experts * self._packed_bytes)
        assert isinstance(spares, Value)
        self._spares = spares
        self._stacks = {
            name: Stack(spares + self._offsets[name], stack.width, stack.lines, stack.width, self._packed_bytes)
            for name, stack in layer.stacks
        }

    def plan_loans(self, order: Sorted, backward: bool, gradients: Hashable = ()) -> None:
        """In place of the op's first barrier. `gradients` says which of the experts' this rank wants."""
        builder, layer, topology = self._builder, self._layer, self._builder.topology
        settings = (
            layer.activation.name,
            *map(float, (layer.activation.alpha, layer.activation.limit, layer.activation.up_offset)),
        )
        ranks_and_scales = [each and (each.rank, float(each.scale)) for each in layer.adapters]
        terms = zlib.crc32(repr((layer.variant, settings, self._offsets, ranks_and_scales, gradients)).encode())
        barrier = builder.barrier_params(signed=True)
        params = {
            "barrier": barrier | {"signature": barrier["signature"] | {"terms": terms}},
            "starts": order.starts,
            "loans": self.loans,
            "prices": prices.prices_of(layer.variant)._asdict(),
            "local_experts": layer.experts,
            "domains": topology.domains,
            "spare_experts": topology.spare_experts,
            "backward": backward,
            "lacks_room": self._packed_bytes + 4 * self._owed_floats > topology.loan_bytes,
        }
        attempt = 2 * topology.ranks + B.kMostLoans * ctypes.sizeof(B.Deal) // 4 + 1
        words = topology.ranks * (1 + layer.experts) + 2 + B.kAttempts * attempt
        builder.wait("balance", B.BalanceParams, params, shared=4 * words)

    def lend(self) -> None:
        """After the rows have been laid out, and before the GEMMs."""
        builder = self._builder
        tensors = []
        for name, stack in self._layer.stacks:
            dense = stack.line_stride == stack.width and stack.width * stack.lines < 2**31
            width, lines = (stack.width * stack.lines, 1) if dense else (stack.width, stack.lines)
            strides = {"expert_stride": stack.expert_stride, "line_stride": 0 if dense else stack.line_stride}
            tensors.append(
                {"source": stack.address, **strides, "offset": self._offsets[name], "width": width, "lines": lines}
            )
        params: Fields = {
            "loans": self.loans,
            "shelves": builder.region("loans"),
            "shelf_bytes": self._packed_bytes,
            "tensors": tensors,
            "local_experts": self._layer.experts,
        }
        builder.spread("lend", B.LendParams, params, builder.sms, B.kLendThreads)
        params = {"barrier": builder.barrier_params(), "loans": self.loans}
        builder.wait("await_lenders", B.AwaitLendersParams, params, later=C.kLending)

    def spares(self) -> Fields:
        """A `Spares`."""
        return {
            "loans": self.loans,
            "shelves": self._builder.offset("loans"),
            "experts": self._spares,
            "stride": self._packed_bytes,
            "pieces": ceil_div(self._packed_bytes, C.kFetchBytes),
            "first": self._layer.experts,
            **experts.biases(self._stacks),
            "adapters": self._stacks["adapters"].address if "adapters" in self._stacks else 0,
        }

    def scales(self) -> list[Fields]:
        """The kernels index these by an expert's number, which for a spare begins at L."""
        before = -self._layer.experts * self._packed_bytes
        return [each | {"data": each["data"] + before} for each in experts.scales(self._layer.variant, self._stacks)]

    def maps(self, backward: bool, read_once: bool) -> dict[int, Map]:
        variant, count = self._layer.variant._replace(backward=backward), self._builder.topology.spare_experts
        maps = experts.matrix_maps(variant, self._stacks, count, read_once)
        return {C.kSpareGate + index: each for index, each in maps.items()}

    def inboxes(self) -> Fields:
        """The fields of `BackwardParams`."""
        return {"inboxes": self._inboxes, "inbox_floats": self._owed_floats}

    def repay(self, products: list[Fields], carries: Fields) -> None:
        """After the op's last barrier. The gradients go to `carries`, if there are any."""
        builder = self._builder
        params = {
            "loans": self.loans,
            "inboxes": WORKSPACE + self._inboxes,
            "inbox_floats": self._owed_floats,
            "products": products,
            **carries,
            "local_experts": self._layer.experts,
        }
        builder.spread("repay", B.RepayParams, params, builder.sms, B.kRepayThreads)
