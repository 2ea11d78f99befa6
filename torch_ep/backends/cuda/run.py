"""Runs a plan: lays its arguments out in host memory once, and for each call binds the open values and launches."""

import contextlib
import ctypes
import functools
import operator
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy
import torch
from torch import Tensor

from torch_ep._compat import cuda as compat
from torch_ep.backends.cuda.plans.plan import Launch, Number, Plan, Value, named
from torch_ep.backends.cuda.runtime import driver, tensor_maps
from torch_ep.backends.cuda.runtime.compile import Source, compile_together
from torch_ep.backends.cuda.runtime.driver import Launcher, check
from torch_ep.backends.cuda.runtime.structs import C, leaves
from torch_ep.backends.cuda.runtime.tensor_maps import MAP_BYTES
from torch_ep.backends.cuda.topology import aligned

Exchange = Callable[[int, int, int], None]  # a rail's launch: the stream, and the addresses of its context and params
_Terms = tuple[tuple[str, int], ...]  # names, each with its factor
_ARGUMENT_ALIGNMENT = 64  # bytes, which a tensor map needs


class Stage(NamedTuple):
    launches: Sequence[Launcher]
    wait: Launcher | None  # follows them. Only an op's last stage may lack one
    params: Any  # the wait's, in which a runner may choose `first_step` and `last_step`, if it puts them back


class Runner(Protocol):
    def run(self, stages: Sequence[Stage]) -> None:
        """Launches them all, in order."""


class _Arguments(NamedTuple):
    """Where one launch's arguments are, in host memory."""

    context: int
    params: int
    maps: int
    pointers: int  # to those three


@dataclass(slots=True)
class _Map:
    point: Callable[[int], tuple[Any, ...]]  # the driver's call that points it at an address
    row: int  # of the program's matrix, for that address
    address: int | None = None  # where it points


class Program:
    """A plan on one rank, whose `facts` are fixed. Its device must be current, and only one thread may run it at once.

    Every value that a plan leaves open is linear in a call's arguments, so binding is one product of a matrix.
    """

    def __init__(self, plan: Plan, facts: Mapping[str, int], device: int, exchange: Exchange | None = None) -> None:
        self.plan, self._device, self._exchange = plan, device, exchange
        self._empty = compat.allocator()
        driver.make_current(device)  # Encoding a tensor map needs a context, and a new thread has none.
        if plan.compile_too or plan.load_too:
            launched = (each.source for each in plan.launches if each.source)
            _compile_once(frozenset((*launched, *plan.compile_too, *(source for source, _ in plan.load_too))))
        # Before any launch: loading waits for running kernels, and one of those could be this op's own barrier.
        self._kernels = [
            each.source and driver.kernel(each.source, f"ep_{each.kernel}", device) for each in plan.launches
        ]
        _load_ahead(plan, device)
        buffers, size = _place_buffers(plan)
        self._scratch_bytes = size.constant
        self._scratch_bytes_per_token = dict(size.terms).get("tokens", 0)
        self._lay_out(facts | buffers)  # type: ignore[operator]
        self._stream: int | None = None
        self._launchers: list[Launcher] = []

    def __call__(self, stream: int, arguments: dict[str, int], runner: Runner | None = None) -> None:
        """`arguments` may have names that the plan does not use."""
        size = self._scratch_bytes + self._scratch_bytes_per_token * arguments["tokens"]
        scratch = self._empty((size,), (1,), torch.uint8) if size else None  # It lives until all is queued.
        arguments["scratch"] = 0 if scratch is None else scratch.data_ptr()
        arguments["one"] = 1
        self._give(*self._pick(arguments))
        self._factors.dot(self._given, self._values)
        self._words[self._places] = self._value_words[self._halves]
        for each in self._maps:
            if (address := self._value_ints[each.row]) != each.address:
                each.address = None  # in case of an interrupt
                check(each.point(address))
                each.address = address

        if stream != self._stream:
            self._launchers = [self._launcher(index, stream) for index in range(len(self._kernels))]
            self._stream = stream
        launchers = self._traced() if _traces else self._launchers
        if runner is None:
            for launch in launchers:
                if (result := launch())[0]:  # Only a failure pays for calling `check`.
                    check(result)
        else:
            runner.run([self._stage(indices, launchers) for indices in self.plan.stages()])

    def _lay_out(self, known: Mapping[str, Number]) -> None:
        launches = self.plan.launches
        sizes = [
            [ctypes.sizeof(C.Context), ctypes.sizeof(each.struct), C.kMaps * MAP_BYTES * bool(each.maps), 3 * 8]
            for each in launches
        ]
        offsets = numpy.cumsum([0, *(aligned(size, _ARGUMENT_ALIGNMENT) for row in sizes for size in row)]).tolist()
        self._words = numpy.zeros((offsets[-1] + _ARGUMENT_ALIGNMENT) // 4, numpy.uint32)
        start = self._words.ctypes.data
        addresses = iter(aligned(start, _ARGUMENT_ALIGNMENT) + offset for offset in offsets)
        self._arguments = [_Arguments(*(next(addresses) for _ in row)) for row in sizes]

        rows: dict[_Terms, int] = {}  # of the matrix. Launches share many of their open values
        self._maps: list[_Map] = []
        for launch, where in zip(launches, self._arguments, strict=True):
            (ctypes.c_int64 * 3).from_address(where.pointers)[:] = [where.context, where.params, where.maps]
            for index, each in (launch.maps or {}).items():
                row = rows.setdefault(tuple(_expand(each.address, known).items()), len(rows))
                self._maps.append(_Map(tensor_maps.encode(where.maps + index * MAP_BYTES, each.shape), row))
        places, halves = [], []
        for launch, where in zip(launches, self._arguments, strict=True):
            for address, kind, value in _fields(launch, where):
                terms = _expand(value, known) if isinstance(value, Value) else {"one": value}
                if terms.keys() == {"one"}:
                    kind.from_address(address).value = terms["one"]
                    continue
                row = rows.setdefault(tuple(terms.items()), len(rows))
                for half in range(ctypes.sizeof(kind) // 4):  # GPUs and their hosts put the low word first.
                    places.append((address - start) // 4 + half)
                    halves.append(2 * row + half)
        self._places, self._halves = numpy.array(places, numpy.intp), numpy.array(halves, numpy.intp)
        self._make_matrix([dict(row) for row in rows])

    def _make_matrix(self, rows: Sequence[Mapping[str, int]]) -> None:
        """Its vectors and their views are made here too, since they would cost a call as much as the product."""
        names = sorted({"one", "scratch"}.union(*rows))
        factors = [[row.get(name, 0) for name in names] for row in rows]
        self._factors = numpy.array(factors, numpy.int64).reshape(len(rows), len(names))
        self._given, self._values = numpy.zeros(len(names), numpy.int64), numpy.zeros(len(rows), numpy.int64)
        self._pick = operator.itemgetter(*names)
        self._give = functools.partial(struct.Struct(f"{len(names)}q").pack_into, self._given.data, 0)
        self._value_words, self._value_ints = self._values.view(numpy.uint32), self._values.data

    def _launcher(self, index: int, stream: int) -> Launcher:
        each, kernel, where = self.plan.launches[index], self._kernels[index], self._arguments[index]
        if kernel is None:
            assert self._exchange is not None
            return functools.partial(_exchange, self._exchange, stream, where.context, where.params)
        return kernel.launcher(stream, each.blocks, each.threads, each.shared, each.cluster, each.early, where.pointers)

    def _stage(self, indices: range, launchers: Sequence[Launcher]) -> Stage:
        last, own = self.plan.launches[indices[-1]], [launchers[index] for index in indices]
        if not last.waits:
            return Stage(own, None, None)
        params = last.struct.from_address(self._arguments[indices[-1]].params)
        return Stage(own[:-1], own[-1], getattr(params, "barrier", params))

    def _traced(self) -> list[Launcher]:
        sms = torch.cuda.get_device_properties(self._device).multi_processor_count

        def launch(index: int) -> tuple[Any, ...]:
            trace, context = _traces[-1], C.Context.from_address(self._arguments[index].context)
            used = torch.zeros(sms, dtype=torch.int32, device=self._device)
            kernel = f"ep_{self.plan.launches[index].kernel}"
            crossed = torch.zeros((), dtype=torch.int64, device=self._device)
            trace.append((kernel, used))
            trace.counts.append((kernel, crossed))
            context.sm_trace, context.crossed = used.data_ptr(), crossed.data_ptr()
            try:
                return self._launchers[index]()
            finally:
                context.sm_trace = context.crossed = 0

        return [functools.partial(launch, index) for index in range(len(self._launchers))]


@functools.cache
def _compile_once(sources: frozenset[Source]) -> None:
    """Plans for other sizes have the same kernels, and even finding those on the disk takes milliseconds."""
    compile_together(sources)


def _load_ahead(plan: Plan, device: int) -> None:
    for source, kernel in plan.load_too:
        driver.kernel(source, f"ep_{kernel}", device)


def _exchange(exchange: Exchange, stream: int, context: int, params: int) -> tuple[Any, ...]:
    exchange(stream, context, params)  # It raises by itself.
    return (0,)


def _place_buffers(plan: Plan) -> tuple[dict[str, Number], Value]:
    """Each buffer's address in one allocation, and its size. A buffer that grows with T comes last."""
    addresses: dict[str, Number] = {}
    end = Value(())
    for name, size in sorted(plan.buffers.items(), key=lambda item: isinstance(item[1], Value)):
        assert not end.terms, "only one buffer may grow with T"
        addresses[name] = named("scratch") + end
        end += size if isinstance(size, Value) else aligned(size)
    return addresses, end


def _fields(launch: Launch, where: _Arguments) -> Iterator[tuple[int, Any, Any]]:
    yield from leaves(C.Context, launch.context, where.context)
    yield from leaves(launch.struct, launch.params, where.params)


def _expand(value: Number, known: Mapping[str, Number]) -> dict[str, int]:
    """The factor of each name that is not `known`. The constant is that of "one"."""
    if not isinstance(value, Value):
        return {"one": value}
    terms = {"one": value.constant}
    for name, times in value.terms:
        for part, factor in (_expand(known[name], {}) if name in known else {name: 1}).items():
            terms[part] = terms.get(part, 0) + times * factor
    return terms


class Trace(list[tuple[str, Tensor]]):
    """For each launch, the kernel's name and a 1 for every SM that ran one of its blocks."""

    def __init__(self) -> None:
        self.counts: list[tuple[str, Tensor]] = []

    def crossed(self, kernel: str) -> int:
        """The bytes that the launches of a fused kernel pulled from their peers."""
        return sum(int(count) for name, count in self.counts if name == f"ep_{kernel}")


_traces: list[Trace] = []


@contextlib.contextmanager
def trace_sms() -> Iterator[Trace]:
    """Traces the launches of all threads."""
    _traces.append(Trace())
    try:
        yield _traces[-1]
    finally:
        _traces.pop()
