"""A plan: an op's buffers and launches, as data, with named places for what only a call knows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_ep.backends.cuda.runtime import Source
from torch_ep.backends.cuda.runtime.tensor_maps import MapShape

Fields = dict[str, Any]  # a struct by keyword. A field is a number, a Value, more Fields, or a list of any of them


@dataclass(frozen=True)
class Value:
    """A sum of multiples of named numbers, such as addresses and T, and a constant.

    A name is a buffer of the plan, a fact about the rank (see `Rank.facts`), or else an argument of each call.
    """

    terms: tuple[tuple[str, int], ...]
    constant: int = 0

    def __add__(self, other: "Number") -> "Value":
        if not isinstance(other, Value):
            return Value(self.terms, self.constant + other)
        return Value(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> "Value":
        return Value(tuple((name, times * factor) for name, times in self.terms), self.constant * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        terms = "+".join(name if times == 1 else f"{times}*{name}" for name, times in self.terms)
        return f"{terms}{self.constant:+}" if self.constant else terms


Number = Value | int


def named(name: str) -> Value:
    return Value(((name, 1),))


def substitute(field: Any, names: Mapping[str, Value]) -> Any:
    """A field, with `names` replaced by what they stand for."""
    if isinstance(field, dict):
        return {key: substitute(each, names) for key, each in field.items()}
    if isinstance(field, list):
        return [substitute(each, names) for each in field]
    if not isinstance(field, Value):
        return field
    return sum((names.get(name, named(name)) * times for name, times in field.terms), Value((), field.constant))


class Map(NamedTuple):
    """A tensor map."""

    address: Value
    shape: MapShape


class Launch(NamedTuple):
    """A kernel takes a `Context`, then `params` as a `struct`, then its tensor maps if it has any."""

    kernel: str  # without "ep_"
    source: Source | None  # None for the exchange, which is the link's
    blocks: int
    threads: int
    shared: int  # bytes
    context: Fields
    struct: Any
    params: Fields
    maps: Mapping[int, Map] | None = None
    cluster: int = 0
    early: bool = False  # it may start while the kernel before still runs, since it waits for that one itself
    waits: bool = False  # for other ranks. It does so in the steps `first_step` to `last_step` of its params

    def __str__(self) -> str:
        notes = [f"cluster={self.cluster}"] * bool(self.cluster) + ["early"] * self.early + ["waits"] * self.waits
        lines = [" ".join([f"{self.kernel}<<<{self.blocks}, {self.threads}, {self.shared}>>>", *notes])]
        lines.append(f"  op={self.context['op']} {_show(self.params)}")
        lines += [f"  map {index}: {each.address} {tuple(each.shape)}" for index, each in (self.maps or {}).items()]
        return "\n".join(lines)


class Plan(NamedTuple):
    """It serves every call whose sizes are at most the ones that it was made for."""

    buffers: Mapping[str, Number]  # bytes of scratch, which only this rank and this call use
    launches: tuple[Launch, ...]
    compile_too: tuple[Source, ...] = ()  # kernels that may be needed soon
    load_too: tuple[tuple[Source, str], ...] = ()  # those that other sizes launch, with their names as in a Launch

    def stages(self) -> Iterator[range]:
        """The launches, cut after each that waits for other ranks."""
        first = 0
        for end, launch in enumerate(self.launches, 1):
            if launch.waits or end == len(self.launches):
                yield range(first, end)
                first = end

    def __str__(self) -> str:
        stages = ["\n".join(str(self.launches[index]) for index in stage) for stage in self.stages()]
        return "\n\n".join([f"buffers: {_show(dict(self.buffers))}", *stages])


def _show(fields: Fields) -> str:
    def one(value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{_show(value)}}}"
        return f"[{', '.join(map(one, value))}]" if isinstance(value, list) else repr(value)

    return " ".join(f"{name}={one(value)}" for name, value in fields.items() if value)


def size_class(size: int, bits: int = 3) -> int:
    """The least number with so many significant bits that is no smaller. With three it is at most a quarter larger."""
    step = (size >> bits).bit_length()
    return -(-size >> step) << step
