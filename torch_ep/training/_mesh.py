"""What each dimension of the caller's mesh means for experts and for dense parameters."""

import functools
import math

import torch
from torch.distributed.device_mesh import DeviceMesh

from torch_ep._compat import mesh as compat

_DIMENSIONS = ("pp", "replicate", "shard", "cp", "ep", "tp")
_SPLIT_EXPERTS = ("ep", "tp")
_SHARD_EXPERTS = ("shard", "cp")
_SHARD_DENSE = ("shard", "cp", "ep")


class Meshes:
    """Reading one of the meshes for the first time is collective, since it may make process groups."""

    def __init__(self, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
        names = mesh.mesh_dim_names or ()
        if "ep" not in names or not set(names) <= set(_DIMENSIONS):
            raise ValueError(
                f'mesh needs a dimension named "ep", and may have "pp", "replicate", "shard", "cp" and "tp", but it '
                f"has {names}; name them with mesh_dim_names"
            )
        self.whole = _with_other_stages(mesh)
        self._sizes = dict(zip(self.whole.mesh_dim_names or (), self.whole.shape, strict=True))
        for dimensions in _SPLIT_EXPERTS, _SHARD_EXPERTS, _SHARD_DENSE:
            self._check_order(dimensions)
        self.device = torch.empty(0, device=mesh.device_type).device

    def size(self, *names: str) -> int:
        return math.prod(self._sizes.get(name, 1) for name in names)

    @property
    def dense_shards(self) -> int:
        return self.size(*_SHARD_DENSE)

    @property
    def expert_shards(self) -> int:
        return self.size(*_SHARD_EXPERTS)

    @property
    def batches(self) -> int:
        """How many ranks of a stage have different tokens. Gradients are the mean over these."""
        return self.size("replicate", *_SHARD_DENSE)

    def each(self, *names: str) -> list[DeviceMesh]:
        """Those of the dimensions that have several ranks."""
        return [self.whole[name] for name in names if self.size(name) > 1]

    @functools.cached_property
    def group(self) -> DeviceMesh:
        """The ranks that the experts are split over."""
        return self._joined(_SPLIT_EXPERTS) or self.whole["ep"]

    @functools.cached_property
    def dense(self) -> DeviceMesh:
        """As FSDP wants it: (replicas, shards), or the second alone."""
        return self._with_replicas(self._joined(_SHARD_DENSE) or self.whole["ep"])

    @functools.cached_property
    def experts(self) -> DeviceMesh:
        """Likewise, the ranks that hold this rank's experts. FSDP needs shards, if only one."""
        shards = self._joined(_SHARD_EXPERTS)
        if shards is None:
            shards = (
                self.whole["shard"] if "shard" in self._sizes else compat.this_rank_alone(self.whole["ep"], "shard")
            )
        return self._with_replicas(shards)

    def _joined(self, names: tuple[str, ...]) -> DeviceMesh | None:
        """Those of the dimensions that have several ranks, as one."""
        present = tuple(name for name, size in self._sizes.items() if name in names and size > 1)
        return compat.flatten(self.whole[present]) if present else None

    def _with_replicas(self, shards: DeviceMesh) -> DeviceMesh:
        return compat.concatenate(self.whole["replicate"], shards) if self.size("replicate") > 1 else shards

    def _check_order(self, names: tuple[str, ...]) -> None:
        """A process group sorts its ranks and a DTensor does not, so the two would disagree on who has which shard."""
        inner = [dim for dim, name in enumerate(self._sizes) if name in names]
        outer = [dim for dim in range(self.whole.ndim) if dim not in inner]
        for ranks in self.whole.mesh.permute(*outer, *inner).reshape(-1, self.size(*names)).tolist():
            if ranks != sorted(ranks):
                along = " x ".join(f'"{name}"' for name in self._sizes if name in names)
                raise ValueError(
                    f"the mesh's ranks must ascend along {along}, but there they are {ranks}; "
                    "make the mesh with init_device_mesh"
                )


def _with_other_stages(mesh: DeviceMesh) -> DeviceMesh:
    """One stage's slice of a pipeline's mesh stands for all of it: norms and faults are the whole model's."""
    root = compat.root(mesh)
    names, all_names = set(mesh.mesh_dim_names or ()), root.mesh_dim_names or ()
    if "pp" in names or "pp" not in all_names:
        return mesh
    if not names <= set(all_names):
        return compat.concatenate(root["pp"], mesh)
    return root[tuple(name for name in all_names if name in names or name == "pp")]
