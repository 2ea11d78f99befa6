"""GIN's set-up ends on every rank when NCCL fails or hangs on one. NCCL is made up, so this needs no GPU."""

import threading
import types
from unittest import mock

import pytest
import torch

from torch_ep import _members
from torch_ep.backends.rails import _gin


def _connect(rank, step, failing):
    """As in NCCL, the peers of a rank that has failed wait for it without end."""
    released, closed = threading.Event(), threading.Event()

    def call(name):
        if name != step:
            return None
        if rank == failing:
            return b"no such card"
        released.wait(60)
        return b"aborted"

    library = types.SimpleNamespace(
        ep_gin_connection_bytes=lambda: 8,
        ep_gin_prepare=lambda _: None,
        ep_gin_connect=lambda *_: call("connect"),
        ep_gin_put_value_works=lambda _: True,
        ep_gin_register=lambda *_: call("register"),
        ep_gin_close=lambda _: closed.set(),
    )
    place = _gin.Place(workspace=torch.empty(8), domain=rank, domains=2, rail=0, largest_put=8, timeout=0.3)
    members = _members.members_of(None)
    with (
        mock.patch.multiple(_gin, _library=lambda _: library, _LEAST_TIMEOUT=0 if failing is None else 60),
        mock.patch("torch.cuda.get_device_capability", lambda _: (9, 0)),
        pytest.raises(_gin.Unavailable) as error,
    ):
        _gin.connect(place, members)
    assert closed.is_set() == (rank == failing)  # A connection is not closed under a call that still uses it.
    released.set()
    assert closed.wait(20)
    assert members.gather(rank) == [0, 1]
    return str(error.value)


@pytest.mark.parametrize(
    ("step", "failing", "message"),
    [
        ("connect", 0, "connecting failed on rank 0: NCCL says: no such card"),
        ("register", 1, "registering the workspace failed on rank 1: NCCL says: no such card"),
        ("connect", None, "NCCL had not finished after 0.3 s"),
    ],
)
def test_every_rank_gives_the_same_reason(ranks, step, failing, message):
    first, second = ranks(_connect, 2, step, failing)
    assert first == second and message in first
