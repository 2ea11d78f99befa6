"""`_take_counts`, by which a compiled graph learns what its calls add to the group's counters."""

import torch
from torch import Tensor

# It returns the rows of each of the L experts, then the rows computed. `like` gives the device.
SCHEMA = "_take_counts(Tensor like, str group, int local_experts) -> Tensor"


def fake(like: Tensor, group: str, local_experts: int) -> Tensor:
    return like.new_empty(local_experts + 1, dtype=torch.int64)
