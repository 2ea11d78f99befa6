"""What a rank says about a call besides its op. Its peers compare that with their own, and refuse any difference."""

import hashlib
from typing import NamedTuple

import torch

_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)
FORMATS = ("", "FP8 tokens", "FP8 experts", "MXFP4 experts", "MXFP4 experts with FP8 activations")
_layers: dict[int, str] = {}


def tag_for(layer: str) -> int:
    """The tag of the layer of this name, the same in every process. From now on, errors call the tag by that name."""
    tag = int.from_bytes(hashlib.blake2b(layer.encode(), digest_size=8).digest(), "little") >> 2
    _layers[tag] = layer
    return tag


class Signature(NamedTuple):
    """H, K and the number of experts are the group's, which every call is checked against."""

    tag: int = 0  # any int64
    dtype: torch.dtype | None = None  # of the rows
    format: str = ""  # one of FORMATS; empty if nothing is quantised
    intermediate: int = 0  # for `mega_moe`

    @property
    def code(self) -> int:
        """All but the tag, in 32 bits. I is a multiple of 8."""
        return self.intermediate // 8 << 6 | FORMATS.index(self.format) << 3 | _DTYPES.index(self.dtype)

    @classmethod
    def decode(cls, tag: int, code: int) -> "Signature":
        return cls(tag, _DTYPES[code & 7], FORMATS[code >> 3 & 7], (code >> 6) * 8)

    def contrast(self, other: "Signature") -> str:
        """The differences, for an error: for example "torch.float16 rows against torch.bfloat16 rows"."""
        pairs = zip(self._phrases(), other._phrases(), strict=True)
        return ", and ".join(f"{own} against {theirs}" for own, theirs in pairs if own != theirs)

    def _phrases(self) -> tuple[str, ...]:
        layer = f"layer {_layers[self.tag]!r}" if self.tag in _layers else f"tag {self.tag}"
        return layer, f"{self.dtype} rows", self.format or "nothing quantised", f"I = {self.intermediate}"
