"""How a rank's failure reaches the caller."""

from collections.abc import Iterable


def with_rank(error: BaseException, rank: int) -> BaseException:
    """The same exception, so that callers can catch its class, with the rank before its message."""
    if not error.args:
        error.args = (f"[rank {rank}]",)
    elif isinstance(error.args[0], str):
        error.args = (f"[rank {rank}] {error.args[0]}", *error.args[1:])
    return error


def unfinished(ranks: Iterable[int], timeout: float) -> TimeoutError:
    return TimeoutError(f"ranks {sorted(ranks)} did not finish within timeout={timeout:g} s")
