"""How long the first call with a new H and I waits for its kernels."""

import io
import time
from collections.abc import Iterator

from torch_ep.backends.cuda.config import Variant
from torch_ep.backends.cuda.runtime.compile import compile_together
from torch_ep.cli._output import Row

FORWARD = Variant(hidden=2048, intermediate=1408)
TITLE = f"The kernels for H={FORWARD.hidden} and I={FORWARD.intermediate}, past the cache"


def seconds() -> Iterator[Row]:
    for purpose, variants in {"to serve": [FORWARD], "to train": [FORWARD, FORWARD._replace(backward=True)]}.items():
        start = time.perf_counter()
        compile_together((variant.source() for variant in variants), report=io.StringIO())
        yield {"kernels": purpose, "s": time.perf_counter() - start}
