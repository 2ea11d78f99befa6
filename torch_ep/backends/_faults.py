"""Faults, and the exceptions that they become. Both back ends report through `Fault`, so their errors read alike."""

from dataclasses import dataclass
from typing import Literal

FaultKind = Literal["timeout", "out_of_step", "routing", "capacity", "tokens", "stalled"]


class Error(RuntimeError):
    """A fault inside an op. The group is unusable until `reset()`."""


class PeerTimeoutError(Error):
    """A peer did not arrive within the group's timeout."""


class OutOfStepError(Error):
    """Ranks are in different ops."""


class RoutingError(Error):
    """An expert id is below -1, or past the last expert."""


class CapacityError(Error):
    """A rank passed more tokens than `max_tokens`, or received more rows than `capacity`."""


@dataclass(frozen=True)
class Fault:
    """What went wrong. Ranks are global.

    | kind        | rank              | value                | limit       |
    |-------------|-------------------|----------------------|-------------|
    | timeout     | the absent one    |                      | in ms       |
    | out_of_step | the one elsewhere |                      |             |
    | routing     | the sender        | the id               | num_experts |
    | capacity    | the receiver      | rows needed          | capacity    |
    | tokens      | the sender        | tokens passed        | max_tokens  |
    | stalled     | the kernel's own  |                      |             |
    """

    kind: FaultKind
    op: str  # the op that `reporter` was in: "dispatch", "combine backward", ...
    rank: int
    reporter: int  # the rank that noticed
    value: int = 0
    limit: int = 0
    other_op: str = ""  # out_of_step: the op that `rank` was in
    detail: str = ""  # what only one back end knows, such as the barrier's tag and round

    def error(self) -> Error:
        rank, op = f"rank {self.rank}", self.op
        cls, message = {
            "timeout": (
                PeerTimeoutError,
                f"{rank} did not reach {op} within {self.limit / 1000:g} s, while rank {self.reporter} waited; "
                "see whether it is alive, or raise the group's timeout",
            ),
            "out_of_step": (
                OutOfStepError,
                f"{rank} is in {self.other_op} while rank {self.reporter} is in {op}; "
                "every rank must make the same calls in the same order",
            ),
            "routing": (
                RoutingError,
                f"{rank} passed expert id {self.value} to {op}; ids run from 0 to {self.limit - 1}, or are -1 for none",
            ),
            "capacity": (
                CapacityError,
                f"{rank} needed {self.value} rows in {op}, but capacity is {self.limit}; raise it, or pass None",
            ),
            "tokens": (
                CapacityError,
                f"{rank} passed {self.value} tokens to {op}, but max_tokens is {self.limit}; raise it on every rank",
            ),
            "stalled": (Error, f"a kernel of {op} on {rank} waited too long for its own blocks and gave up"),
        }[self.kind]
        return cls(f"{message} ({self.detail})" if self.detail else message)
