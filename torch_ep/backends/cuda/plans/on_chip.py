"""When a forward keeps its activations on chip. That sets its speed, and never a bit of its result."""

from torch_ep.backends.cuda.plans.builder import Builder
from torch_ep.backends.cuda.plans.schedule import Schedule, Workload

_MOST_INTERMEDIATE = 256  # A thread has the registers for its share of so many activations, beside its sums.
_MOST_HIDDEN = 2048  # On an H100 the kernel gained at 1536 and not at 4096, where rows are too long to stay in L2.
_LEAST_ROWS = 1024  # for each expert, and for each SM. On an H100 the two kernels were level at half as many.


def choose(builder: Builder, work: Workload, cluster_blocks: int) -> tuple[Workload, Schedule] | None:
    """The work and the schedule of `forward_on_chip`, if that kernel takes the layer and is the faster one."""
    variant = work.variant
    small = variant.intermediate <= _MOST_INTERMEDIATE and variant.hidden <= _MOST_HIDDEN
    if not (small and variant.gathers) or variant.interleaved:
        return None
    work = work._replace(variant=variant._replace(on_chip=True))
    for each in variant, work.variant:
        builder.may_launch(each.name, each.source())
    if not _pays(work):
        return None
    # A window is one task, with a tile for each block. There are no rings and no pulls.
    return work, Schedule(
        window_tiles=cluster_blocks,
        window_rows=work.window_rows(cluster_blocks),
        most_windows=work.most_windows(cluster_blocks),
        ring_windows=0,
        lag_windows=0,
        pull_shift=0,
        opening_tickets=0,
        box_rows=0,
    )


def _pays(work: Workload) -> bool:
    """Each task streams a whole expert through one cluster, so tasks must be full, and enough to keep all SMs busy."""
    return work.expected_rows >= _LEAST_ROWS * max(work.experts, work.sms)
