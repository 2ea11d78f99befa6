"""Pipeline, context and tensor parallelism beside expert parallelism, against one process."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import torch_ep
from tests.training import _model as m

MICRO_BATCHES, TOKENS = 4, 5
SCHEDULES = {
    "1F1B": (pipelining.Schedule1F1B, 1),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, 2),
    "zero bubble": (pipelining.ScheduleInterleavedZeroBubble, 2),
}
GPU = pytest.mark.gpu


def compile_blocks(blocks, backend):
    torch.compiler.reset()
    for block in blocks if backend else ():
        block.compile(fullgraph=True, backend=backend)


def assert_matches(ours, norm, twins, batches):
    """`ours` has some of the gradients of the whole model, and `norm` is that of all."""
    for twin in twins:
        twin(batches).backward()
    plain, exact = (m.gradients(twin.model) for twin in twins)
    m.assert_as_close_as(ours, *({name: each[name] for name in ours} for each in (plain, exact)))
    tolerance = 1e-5 if twins[0].dtype == torch.float32 else 2e-2
    assert norm.item() == pytest.approx(torch.nn.utils.get_total_norm(exact.values()).item(), rel=tolerance)


def twins_of(model, device):
    return [m.OneProcess(model, dtype, device) for dtype in (m.DTYPES[device], torch.float64)]


class Stage(nn.Module):
    """Some of a model's layers, under the names that they have in it."""

    def __init__(self, model, first, blocks):
        super().__init__()
        self.first = model.first if first else None
        self.blocks = nn.ModuleDict({str(index): model.blocks[index] for index in blocks})

    def forward(self, x, scores):
        x = x if self.first is None else self.first(x)
        for block in self.blocks.values():
            x = block(x, scores)
        return x


@contextlib.contextmanager
def pipeline(rank, device, schedule, *, backend=None, dense_stage=False, copies=False, mesh=None, **options):
    """Two ranks to a stage. Yields the group, this rank's stages, a function that runs one batch, and the twins."""
    kind, per_rank = SCHEDULES[schedule]
    whole = (
        m.mesh_of(device, (2, 2, 1), ("pp", "replicate", "ep")) if copies else m.mesh_of(device, (2, 2), ("pp", "ep"))
    )
    model = m.Model(layers=1 + per_rank)
    twins, place = twins_of(model, device), rank // 2
    layers = [[], [0, 1]] if dense_stage else [[0], [1]] if per_rank == 1 else [[], [0], [1], [2]]
    stages = {index: Stage(model, index == 0, layers[index]) for index in range(place, len(layers), 2)}
    modules = list(stages.values())
    with m.spread(modules if per_rank > 1 else modules[0], device, mesh=mesh or whole, **options) as group:
        blocks = [block for stage in modules for block in stage.blocks.values()]
        compile_blocks(blocks, backend if rank % 2 else None)  # One rank of each stage is enough.
        here = torch.empty(0, device=device).device
        runners = [
            pipelining.PipelineStage(stage, index, len(layers), here, group=whole.get_group("pp"))
            for index, stage in stages.items()
        ]
        runner = kind(runners if per_rank > 1 else runners[0], MICRO_BATCHES, loss_fn=lambda y, _: model.finish(y))

        def run(call="step", seed=rank % 2):
            x, scores = m.batch(seed, MICRO_BATCHES * TOKENS, device)
            getattr(runner, call)(*([x] if place == 0 else []), scores=scores, target=x if place else None)

        yield group, modules, run, twins


def pipelined(rank, device, schedule, settings):
    if settings.pop("slice", False):
        settings["mesh"] = m.mesh_of(device, (2, 2), ("pp", "ep"))["ep"]
    splits = torch._functorch.config.patch(donated_buffer=schedule != "zero bubble")
    with splits, pipeline(rank, device, schedule, **settings) as (_, stages, run, twins):
        run()
        ours = {name: grad for stage in stages for name, grad in m.gradients(stage).items()}
        norm = torch_ep.clip_grad_norm_([each for stage in stages for each in stage.parameters()], 1e9)
    assert_matches(ours, norm, twins, micro_batches(range(2), device))


def micro_batches(seeds, device):
    """The schedule takes the mean over its micro-batches, and the twins over the batches that they are given."""
    batches = [m.batch(seed, MICRO_BATCHES * TOKENS, device) for seed in seeds]
    return [pair for x, scores in batches for pair in zip(x.split(TOKENS), scores.split(TOKENS), strict=True)]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_pipelines_gradients_and_norm(ranks, schedule, backend):
    m.on_ranks(ranks, pipelined, "cpu", schedule, {"backend": backend})


@pytest.mark.parametrize(
    ("schedule", "settings"),
    [("1F1B", ["dense_stage", "copies"]), ("1F1B", ["slice"]), ("zero bubble", ["copies"])],
    ids=str,
)
def test_stages_without_experts_with_copies_and_with_a_slice_of_the_mesh(ranks, schedule, settings):
    m.on_ranks(ranks, pipelined, "cpu", schedule, dict.fromkeys(settings, True))


@GPU
@pytest.mark.parametrize("schedule", ["1F1B", "zero bubble"])
def test_a_pipeline_on_the_kernels(ranks, schedule):
    m.on_ranks(ranks, pipelined, "cuda", schedule, {})


def failing_stage(rank, device, schedule, dense_stage):
    with pipeline(rank, device, schedule, dense_stage=dense_stage) as (group, stages, run, _):
        parameters = [each for stage in stages for each in stage.parameters()]
        optimizer, experts = m.sgd(parameters), [block.experts for stage in stages for block in stage.blocks.values()]
        run()
        good = [m.whole(each.grad) for each in parameters]
        optimizer.zero_grad()

        def skip_the_step():
            assert torch_ep.clip_grad_norm_(parameters, 1.0).isnan()
            run()

        for culprit, call, then in (0, "step", optimizer.step), (3, "step", skip_the_step), (2, "eval", None):
            culprit = max(culprit, 2 * dense_stage)
            with contextlib.ExitStack() as stack, pytest.raises(torch_ep.RoutingError, match=f"rank {culprit} passed"):
                if rank == culprit:
                    stack.enter_context(experts[-1].register_forward_pre_hook(lambda _, a: (a[0], a[1] + 99, a[2])))
                run(call)
                then()
            group.reset()
        run()
        torch.testing.assert_close([m.whole(each.grad) for each in parameters], good, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("schedule", "dense_stage"), [("1F1B", True), m.exhaustive("interleaved", False), ("zero bubble", False)]
)
def test_a_fault_in_any_stage_raises_on_all_and_leaves_nothing_behind(ranks, schedule, dense_stage):
    m.on_ranks(ranks, failing_stage, "cpu", schedule, dense_stage)


def partial_steps(rank, device):
    mesh = m.mesh_of(device, (2, 2), ("stage", "ep"))["ep"]
    with pipeline(rank, device, "1F1B", mesh=mesh) as (_, _, run, _), pytest.raises(ValueError, match='named "pp"'):
        run()
    resharding = pipeline(rank, device, "zero bubble", reshard_after_forward=True)
    with resharding as (_, _, run, _), pytest.raises(ValueError, match="leave reshard_after_forward out"):
        run()


def test_pipelines_that_would_take_a_partial_step_are_refused(ranks):
    m.on_ranks(ranks, partial_steps, "cpu")


def own_scheduler(rank, device):
    for shape, names, told in ((2, 2), ("stage", "ep"), 1), ((2, 1, 2), ("other", "pp", "ep"), 0):
        model = m.Model(layers=1)
        with m.spread(model, device, mesh=m.mesh_of(device, shape, names)[names[1:]]):
            model(*m.batch(rank, 4, device)).backward()
            with warnings.catch_warnings(record=True) as seen:
                warnings.simplefilter("always")
                torch_ep.clip_grad_norm_(model.parameters(), 1.0)
                m.sgd(model.parameters()).step()
        assert sum("has 2 of the job's ranks" in str(each.message) for each in seen) == told


def test_a_mesh_that_may_be_one_stage_of_an_unseen_pipeline_says_so_once(ranks):
    m.on_ranks(ranks, own_scheduler, "cpu")


def pipelined_slices(rank, device):
    """A pipeline first runs on made-up inputs, so the ranks along "tp" compare their ids at the step."""
    mesh = m.mesh_of(device, (2, 1, 2), ("pp", "ep", "tp"))
    with pipeline(rank, device, "1F1B", mesh=mesh, max_tokens=None) as (group, (stage,), run, twins):
        run(seed=rank % 2)
        with pytest.raises(ValueError, match='along "tp" passed different expert ids'):
            m.sgd(stage.parameters()).step()
        group.reset()
        run(seed=0)
        ours, norm = m.gradients(stage), torch_ep.clip_grad_norm_(stage.parameters(), 1e9)
        group.check()
    assert_matches(ours, norm, twins, micro_batches([0], device))


def test_a_pipeline_with_tensor_parallelism(ranks):
    m.on_ranks(ranks, pipelined_slices, "cpu")


def sliced(rank, device, shape, names, backend):
    """Ranks along "cp" have different tokens, and those along "tp" the same, in numbers that it does not divide."""
    mesh, model = m.mesh_of(device, shape, names), m.Model(layers=1 if backend else 2)
    twins, tp = twins_of(model, device), mesh["tp"].size() if "tp" in names else 1
    for block in model.blocks if tp > 1 else ():
        parallelize_module(block.dense, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    batches = [m.batch(seed, tokens, device) for seed, tokens in enumerate([m.MAX_TOKENS, 7, 3, 9][: m.RANKS // tp])]
    with m.spread(model, device, mesh=mesh) as group:
        compile_blocks(model.blocks, backend)
        if tp > 1 and backend:  # A graph cannot raise, so the step does. Only one pair of ranks disagrees.
            x, scores = batches[rank // tp]
            model(x, -scores if rank == 3 else scores).backward()
            with pytest.raises(ValueError, match='along "tp" passed different expert ids'):
                m.sgd(model.parameters()).step()
            group.reset()
            group.expert_load.zero_()
        model(*batches[rank // tp]).backward()
        ours = m.gradients(model)
        norm = torch_ep.clip_grad_norm_(model.parameters(), 1e9)
        torch.optim.AdamW(model.parameters(), foreach=True).step()
        rows = group.expert_load.sum()
        dist.all_reduce(rows)
    assert rows == len(model.blocks) * m.TOP_K * sum(len(x) for x, _ in batches)  # No token is computed twice.
    assert_matches(ours, norm, twins, batches)


@pytest.mark.parametrize(
    ("device", "shape", "names", "backend"),
    [
        ("cpu", (2, 2), ("cp", "ep"), None),
        ("cpu", (2, 2), ("cp", "ep"), "aot_eager"),
        ("cpu", (2, 2, 1), ("shard", "cp", "ep"), None),
        ("cpu", (2, 2), ("ep", "tp"), None),
        ("cpu", (2, 2), ("ep", "tp"), "aot_eager"),
        ("cpu", (2, 1, 2), ("shard", "ep", "tp"), None),
        ("cpu", (2, 1, 2), ("replicate", "ep", "tp"), None),
        ("cpu", (2, 1, 2), ("cp", "ep", "tp"), None),
        pytest.param("cuda", (2, 2), ("cp", "ep"), None, marks=GPU),
        pytest.param("cuda", (2, 2), ("ep", "tp"), None, marks=GPU),
    ],
    ids=str,
)
def test_context_and_tensor_parallelism(ranks, device, shape, names, backend):
    m.on_ranks(ranks, sliced, device, shape, names, backend)


def sequence_parallel(rank, device):
    mesh, experts = m.mesh_of(device, (2, 2), ("ep", "tp")), m.Model(layers=1).blocks[0].experts
    alone = copy.deepcopy(experts)
    x, scores = m.batch(rank // 2, 6, device)
    weights, ids = scores.softmax(1).topk(m.TOP_K)
    with m.spread(experts, device, mesh=mesh, fsdp=False):
        with pytest.raises(ValueError, match='the ranks along "tp" passed different expert ids'):
            experts(x, (ids + rank) % m.EXPERTS, weights)
        inputs = [each.view(2, 3, -1) for each in (x.requires_grad_(), ids, weights)]
        y = experts(*(DTensor.from_local(each, mesh["tp"]).redistribute(placements=[Shard(1)]) for each in inputs))
        assert y.placements == (Shard(1),)
        results = [(each, *torch.autograd.grad(each.sum(), x)) for each in (y.full_tensor(), alone(*inputs))]
    torch.testing.assert_close(*results)


def test_tokens_may_be_split_along_tp_as_a_dtensor_but_not_differ(ranks):
    m.on_ranks(ranks, sequence_parallel, "cpu")


def apart_later(rank, device, backend):
    model = m.Model(layers=1)
    (x, scores), own = m.batch(rank // 2, 16, device), m.batch(rank, 16, device)
    with m.spread(model, device, (2, 2), ("ep", "tp")) as group, torch.no_grad():
        compile_blocks(model.blocks, backend)
        model(x, scores)
        model(x, torch.cat([own[1][:2], scores[2:]]))  # as near ties would
        with pytest.raises(ValueError, match='along "tp" passed different expert ids'):
            model(*own)
        group.reset()
        group.check()
        assert model(x, scores).isfinite()


@pytest.mark.parametrize("backend", [None, m.exhaustive("aot_eager")])
def test_batches_that_differ_along_tp_only_later_are_refused_too(ranks, backend):
    m.on_ranks(ranks, apart_later, "cpu", backend)


def seeded_apart(rank, device):
    mesh = m.mesh_of(device, (2, 2), ("ep", "tp"))
    for place in device, "meta":
        with torch.device(place):
            model = m.Model(layers=1)
        refusal = pytest.raises(ValueError, match=r'first\.weight differs between the ranks along "tp"')
        if place == device:
            nn.init.constant_(model.first.weight, rank == 3)
            with refusal:
                m.spread(model, device, mesh=mesh)
            assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
        with m.spread(model, device, mesh=mesh, ignored_params={model.first.weight} if place == device else None):
            if place == "meta":
                for parameter in model.to_empty(device=device).parameters():
                    nn.init.constant_(parameter, rank == 3 and parameter is model.first.weight)
                with refusal:
                    model(*m.batch(0, 4, device))


def test_dense_parameters_that_differ_along_tp_are_refused(ranks):
    m.on_ranks(ranks, seeded_apart, "cpu")
