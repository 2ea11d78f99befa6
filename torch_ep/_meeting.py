"""How the hosts of some ranks exchange small values outside an op: through a store, with a deadline.

A `gather` is one *turn*. Each rank appends its value to the turn's list, and the last to come publishes the list as
the turn's *verdict*. A rank that gives up publishes a fault instead. Only the first verdict counts, so all ranks see
the same one, however late they come. That makes a few requests per rank, whatever the number of ranks.

Turns are counted within a *session*, whose keys are new to the store. Its first rank calls it, and the others follow.

Waits poll, because a store's own wait cannot be interrupted, and logs its timeout.
"""

import contextlib
import hashlib
import pickle
import time
import uuid
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist

from torch_ep.backends._faults import Fault
from torch_ep.backends._store import LINGER, STORE_IS_GONE, absence, peek, polls, records

# Seconds past the timeout that a reset waits. A peer may be waiting in an op, which gives up only after its roll call.
RESET_GRACE = 3.0
_READING = 2.0  # seconds that ranks have to read a verdict, before the store's host may move on and exit


class Meeting:
    """Making one is collective. Ranks make their meetings in the same order.

    After an exception on any rank, `gather` raises on every rank until all have called `reset`.

    Args:
        among: a process group, or global ranks in any order. This rank is one of them.
        timeout: seconds that `gather` and `reset` wait. Ranks may start far apart, so making the meeting waits for
            `patience`: this or the store's timeout, whichever is longer.
        op: what the user called, for messages.
    """

    def __init__(self, among: dist.ProcessGroup | Sequence[int], timeout: float, op: str) -> None:
        if isinstance(among, dist.ProcessGroup):
            self.ranks, store = dist.get_process_group_ranks(among), among.get_group_store()
        else:
            assert dist.group.WORLD is not None
            self.ranks, store = list(among), dist.group.WORLD.get_group_store()
        self.timeout = timeout
        self.patience = max(timeout, store.timeout.total_seconds())  # type: ignore[attr-defined]
        self._me = dist.get_rank()
        self._turn = 0
        self.fault: Fault | None = None  # what `gather` raises until `reset`
        # Process groups that were split from one parent may have the same name, and so the same keys.
        lobby = dist.PrefixStore(f"torch_ep/{hashlib.sha256(repr(self.ranks).encode()).hexdigest()[:16]}", store)
        self._session = self.store = self._join(lobby, op, self.patience, 0.0)  # Its keys are no other's.

    def gather(self, value: Any, op: str, *, grace: float = 0.0) -> list[Any]:
        """Every rank's `value`, in the order of `ranks`. Ranks whose values are equal may share one object."""
        if self.fault is not None:
            raise self.fault.error()
        message = pickle.dumps((self._me, op, pickle.dumps(value)))
        self._turn += 1
        try:
            verdict = self._take_turn(message, op, grace)
        except dist.DistError:
            verdict = absence(op, [0], self._me, self.timeout, STORE_IS_GONE)
        except BaseException as error:
            self._leave(f"the handler of {type(error).__name__}", op, self._turn, self._turn + 1)
            raise
        if isinstance(verdict, Fault):
            self.fault = verdict
            raise self._linger(verdict).error()
        values = {each: pickle.loads(each) for each in set(verdict)}
        return [values[each] for each in verdict]

    def heed(self) -> None:
        """For a rank that is busy between gathers: raises what the next one would, if a peer has given up already."""
        if stored := peek(self._session, f"{self._turn + 1}/verdict"):
            self.fault = fault = _read(stored)  # Without this rank, it can only be a fault.
            raise fault.error()

    def reset(self, op: str = "reset()") -> None:
        """Collective, wherever each rank has stopped. After a timeout it may be called again."""
        self._leave(op, "another call", self._turn + 1)
        self._session = self._join(self.store, op, self.timeout, RESET_GRACE)
        self._turn, self.fault = 0, None

    def _take_turn(self, message: bytes, op: str, grace: float) -> list[bytes] | Fault:
        store, turn = self._session, self._turn
        store.append(f"{turn}/values", message)  # type: ignore[attr-defined]
        stored = None
        if store.add(f"{turn}/count", 1) < len(self.ranks):
            looks = (peek(store, f"{turn}/verdict") for _ in polls(self.timeout + grace, len(self.ranks)))
            stored = next(filter(None, looks), None)
        if stored is None:  # This rank is the last to come, or has waited long enough.
            stored = _decide(store, f"{turn}/verdict", self._judge(records(store, f"{turn}/values"), op))
            if not isinstance(_read(stored), Fault):
                for key in ("values", "count", "verdict", "read"):  # Every rank is past the turn before.
                    store.delete_key(f"{turn - 1}/{key}")
        verdict: list[bytes] | Fault = _read(stored)
        if not isinstance(verdict, Fault):
            self._let_all_read(store, f"{turn}/read")
        return verdict

    def _judge(self, messages: Iterator[tuple[int, str, bytes]], op: str) -> list[bytes] | Fault:
        values: dict[int, bytes] = {}
        distinct: dict[bytes, bytes] = {}  # Pickle writes one object once, so equal values take no room.
        for rank, their_op, value in messages:
            if their_op != op:
                return Fault(kind="out_of_step", op=op, rank=rank, reporter=self._me, other_op=their_op)
            values[rank] = distinct.setdefault(value, value)
        if absent := [rank for rank in self.ranks if rank not in values]:
            return absence(op, absent, self._me, self.timeout)
        return [values[rank] for rank in self.ranks]

    def _leave(self, whereabouts: str, op: str, *turns: int) -> None:
        """Tells the ranks that are in these turns, or come to them, not to wait for this one."""
        self.fault = self.fault or self._elsewhere(whereabouts, op)
        with contextlib.suppress(dist.DistError):
            for turn in turns:
                _decide(self._session, f"{turn}/verdict", self.fault)

    def _join(self, lobby: dist.Store, op: str, timeout: float, grace: float) -> dist.Store:
        """A new session. The lobby may hold anything from earlier ones, also from a job that died."""
        try:
            outcome = (self._call if self._me == self.ranks[0] else self._follow)(lobby, op, timeout, grace)
        except dist.DistError:
            outcome = absence(op, [0], self._me, timeout, STORE_IS_GONE)
        if isinstance(outcome, Fault):
            raise self._linger(outcome).error()
        self._let_all_read(outcome, "read")
        return outcome

    def _call(self, lobby: dist.Store, op: str, timeout: float, grace: float) -> dist.Store | Fault:
        key = uuid.uuid4().hex
        session = dist.PrefixStore(key, lobby)
        lobby.set("session", key)
        with self._attending(session, op):
            for _ in polls(timeout + grace, 1):
                if len(set(records(session, "present"))) == len(self.ranks) or peek(session, "verdict"):
                    break
        absent = self._absent(session)
        fault = absence(op, absent, self._me, timeout) if absent else None
        return _read(_decide(session, "verdict", fault)) or session

    def _follow(self, lobby: dist.Store, op: str, timeout: float, grace: float) -> dist.Store | Fault:
        seen, session = None, None
        with contextlib.ExitStack() as stack:
            for _ in polls(timeout + grace, len(self.ranks)):
                # In this order, since the first rank may call another session once this one has its verdict.
                key = peek(lobby, "session")
                if session is not None and (verdict := peek(session, "verdict")):
                    return _read(verdict) or session
                if key is not None and key != seen:
                    seen, session = key, dist.PrefixStore(key.decode(), lobby)
                    if peek(session, "verdict"):  # It was over before this rank came.
                        session = None
                    else:
                        stack.enter_context(self._attending(session, op))
        if session is None:
            return absence(op, self.ranks[:1], self._me, timeout)
        fault = absence(op, self._absent(session) or self.ranks[:1], self._me, timeout)
        return _read(_decide(session, "verdict", fault)) or session

    @contextlib.contextmanager
    def _attending(self, session: dist.Store, op: str) -> Iterator[None]:
        """A rank that is interrupted ends the session, which must not begin without it."""
        try:
            session.append("present", pickle.dumps(self._me))  # type: ignore[attr-defined]
            yield
        except BaseException as error:
            with contextlib.suppress(dist.DistError):
                _decide(session, "verdict", self._elsewhere(f"the handler of {type(error).__name__}", op))
            raise

    def _elsewhere(self, whereabouts: str, op: str) -> Fault:
        peer = next((rank for rank in self.ranks if rank != self._me), self._me)
        return Fault(kind="out_of_step", op=op, rank=self._me, reporter=peer, other_op=whereabouts)

    def _absent(self, session: dist.Store) -> list[int]:
        present = set(records(session, "present"))
        return [rank for rank in self.ranks if rank not in present]

    def _let_all_read(self, store: dist.Store, key: str) -> None:
        """Rank 0 may host the store, and this may be the last thing that it does."""
        with contextlib.suppress(dist.DistError):
            if self._me == 0:
                any(len(peek(store, key) or "") == len(self.ranks) - 1 for _ in polls(_READING, 1))
            elif 0 in self.ranks:
                store.append(key, ".")  # type: ignore[attr-defined]

    def _linger(self, fault: Fault) -> Fault:
        if self._me == 0:
            time.sleep(LINGER)
        return fault


def _decide(store: dist.Store, key: str, verdict: Any) -> bytes:
    """Returns the first verdict, as stored. Every rank reads it, and the ranks' values are much alike."""
    return store.compare_set(key, "", zlib.compress(pickle.dumps(verdict), 1))  # type: ignore[arg-type]


def _read(stored: bytes) -> Any:
    return pickle.loads(zlib.decompress(stored))
