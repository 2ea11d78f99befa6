"""An op's arguments as one table, from which its schema, its checks, its casts and its autograd all follow."""

from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

from torch import Tensor


class Role(NamedTuple):
    """One row. It annotates a field of the named tuple that holds an op's arguments, in the schema's order."""

    type: str  # as a schema spells it
    gradient: str | None = None  # the output of the backward op that holds its gradient
    cast: Literal["down", "wide"] | None = None  # autocast rounds "down" tensors; "wide" ones may stay float32
    shape: tuple[str, ...] = ()  # of an expert's matrix, bias or adapter, in the letters of `_mega_moe.check`
    scales: str | None = None  # the argument that holds a matrix's scales, if it is quantised


Rows = Annotated[Tensor, Role("Tensor", gradient="x", cast="down")]
RouterWeights = Annotated[Tensor, Role("Tensor", gradient="weights", cast="wide")]
Plain = Annotated[Tensor, Role("Tensor")]
Handle = Annotated[list[Tensor], Role("Tensor[]")]
Anchor = Annotated[Tensor | None, Role("Tensor?")]
Text = Annotated[str, Role("str")]
Fixed = Annotated[int, Role("int")]
Symbolic = Annotated[int, Role("SymInt")]


class Table:
    """What follows from the roles of a named tuple's fields."""

    def __init__(self, record: Any) -> None:
        self.record = record
        hints = get_type_hints(record, include_extras=True)
        self.roles: dict[str, Role] = {name: hints[name].__metadata__[0] for name in record._fields}
        self.differentiable = tuple(name for name, role in self.roles.items() if role.gradient)
        self.tensors = tuple(n for n, role in self.roles.items() if role.type.startswith("Tensor") and n != "anchor")
        self.settings = tuple(name for name, role in self.roles.items() if not role.type.startswith("Tensor"))
        self._places = {name: place for place, name in enumerate(self.roles)}
        defaults = {name: f"={value!r}".replace("'", '"') for name, value in record._field_defaults.items()}
        self.signature = ", ".join(f"{role.type} {name}{defaults.get(name, '')}" for name, role in self.roles.items())

    def changed(self, arguments: Any, name: str, value: Any) -> Any:
        """The record with one new value. `_replace` takes five times as long."""
        values = list(arguments)
        values[self._places[name]] = value
        return self.record(*values)
