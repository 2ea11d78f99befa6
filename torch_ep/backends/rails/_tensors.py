"""The rail of the collective back end, in plain tensor operations.

T tokens on this rank, H hidden, K top-k, D domains, M max_tokens. A *visit* is one token in one domain.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_ep.backends import _formats
from torch_ep.backends._contract import Call, Config
from torch_ep.backends.collective import Collective, Problem, _rows, judge
from torch_ep.backends.rails._collectives import Collectives, Pieces
from torch_ep.backends.rails._layout import count_domains

Outputs = Sequence[Tensor | None]


class Arrivals(NamedTuple):
    """The tokens that visit this rank's domain, in D blocks of M. They are valid until the op ends."""

    ids: Tensor  # [D * M, K] int32, within the domain; -1 for other domains' experts, and past each block's tokens
    weights: Tensor  # [D * M, K], float32 or wider; only if any were sent
    rows: list[Tensor]  # [D * M, H] each


class TensorRail:
    """Every op is one `send`, then one `bring_home` or `finish`. A fault in any of them is the inner back end's."""

    def __init__(self, config: Config, rank: int, inner: Collective, link: Collectives, device: torch.device) -> None:
        self._device = device
        self._config, self._inner, self._link = config, inner, link
        self._domain, self._domains = rank // config.ranks_per_domain, count_domains(config)

    def send(
        self, op: str, ids: Tensor, weights: Tensor | None, rows: Sequence[Tensor], call: Call, fp8: bool = False
    ) -> Arrivals:
        """Judges `ids`, and sends each token once to every domain where it has an expert.

        With `fp8` there is one tensor of rows, which is quantised first, and arrives as narrower FP8 rows.
        """
        self._op, self._signature = op, call.signature
        self._link.begin(op, False, call.signature)
        with self._inner.until_fault():  # Peers hear of an exception, rather than wait for this rank.
            problem = judge(ids, self._config)
            tokens, local_ids = self._route(torch.full_like(ids, -1) if problem else ids)
            rows = [_formats.to_fp8_rows(rows[0])] if fp8 else rows
            outgoing = [local_ids, *(each[tokens] for each in rows)]
            if weights is not None:
                outgoing.append(weights[tokens].to(_rows.wide(rows[0].dtype)))
            boxes = [each.new_empty(self._domains, self._config.max_tokens, each.shape[1]) for each in outgoing]
            boxes[0].fill_(-1)
        pieces = [(each.split(self._sent), box) for each, box in zip(outgoing, boxes, strict=True)]
        self._came = self._exchange(self._sent, pieces, problem)
        came = [box.flatten(0, 1) for box in boxes]
        return Arrivals(came[0], came[-1], came[1 : 1 + len(rows)])

    def _route(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each visit's token and its ids there, ordered by domain, then token. Notes the way home."""
        experts = self._config.num_experts // self._domains
        homes = ids.long().div(experts, rounding_mode="floor")  # -1 stays -1
        used = homes >= 0
        keys = homes * len(ids) + torch.arange(len(ids), device=ids.device)[:, None]
        visits, slot_visits = keys[used].unique(return_inverse=True)
        domains, tokens = visits // max(len(ids), 1), visits % max(len(ids), 1)
        self._sent = _rows.bounds(domains, self._domains).diff().tolist()
        # [T, K] each. One past the last visit stands for none.
        self._slot_visits = torch.full_like(homes, len(visits)).index_put_((used,), slot_visits)
        repeats = (homes[:, :, None] == homes[:, None, :]).tril(-1).any(2)
        self._first_visits = self._slot_visits.masked_fill(repeats, len(visits))
        return tokens, torch.where(homes[tokens] == domains[:, None], ids[tokens] % experts, -1).int()

    def _exchange(self, counts: list[int], pieces: Pieces, problem: Problem | None = None) -> list[int]:
        if self._inner.fault() is None:
            with self._inner.until_fault():
                came = self._link.exchange(counts, pieces, problem)
                own = counts[self._domain]
                for source, target in pieces:
                    target[self._domain][:own] = source[self._domain][:own]
                return came
        return []

    def bring_home(self, sums: Tensor, scalars: Tensor | None, spoiled: Outputs = ()) -> tuple[Tensor, Tensor | None]:
        """Each token's sum over its domains, [T, H]; and from `scalars`, [D * M, K], each slot's, or 0."""
        outgoing = [sums] if scalars is None else [sums, scalars.to(_rows.wide(sums.dtype))]
        returned = [each.new_zeros(sum(self._sent) + 1, each.shape[1]) for each in outgoing]
        pieces = [
            (each.unflatten(0, (self._domains, -1)), back[:-1].split(self._sent))
            for each, back in zip(outgoing, returned, strict=True)
        ]
        self._link.begin(self._op, True, self._signature)
        self._exchange(self._came, pieces)
        total = _rows.sum_slots(returned[0], None, self._first_visits)
        gathered = None if scalars is None else _rows.fresh(returned[1].gather(0, self._slot_visits), scalars.dtype)
        self.finish((total, gathered, *spoiled))
        return total, gathered

    def finish(self, spoiled: Outputs, zeroed: Sequence[Tensor] = ()) -> None:
        """After a fault anywhere, `spoiled` become NaN or -1, and `zeroed` 0."""
        # Every step of the collective back end is agreed among all ranks, so a fault needs no passing on.
        if self._inner.fault() is not None:
            for each in spoiled:
                if each is not None:
                    each.fill_(math.nan if each.is_floating_point() else -1)
            for each in zeroed:
                each.zero_()

    def barrier(self, tag: int) -> None:
        if self._inner.fault() is None:
            with self._inner.until_fault():
                if self._device.type == "cuda":
                    torch.cuda.current_stream(self._device).synchronize()  # Arrive after the queued work.
                self._link.barrier(tag)
