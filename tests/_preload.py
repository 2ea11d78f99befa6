"""What the ranks' fork server imports, once for all of them. Nothing here may start CUDA, which a fork cannot keep."""

import gc
import os
import signal

gc.disable()

import pytest  # noqa: E402, F401
import torch._dynamo  # noqa: E402
import torch.distributed.checkpoint  # noqa: E402
import torch.distributed.fsdp  # noqa: E402

if torch.version.cuda is None:  # Inductor looks for a GPU as it is imported.
    import torch._inductor.compile_fx

gc.freeze()  # Collections in the ranks skip these objects, and so leave their pages shared.
gc.enable()
os.register_at_fork(after_in_child=torch.default_generator.seed)  # or all ranks would draw the same numbers
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell makes its background jobs ignore Ctrl-C.
