"""In any loop, a fault raises on every rank at one point, and the failed step leaves nothing behind."""

import contextlib
import copy
import dataclasses
import gc
import io
import os
import random
import signal
import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import torch_ep
from tests.training import _model as m
from torch_ep.ops._groups import Entry
from torch_ep.testing._processes import Pool

CULPRIT = 3
MESHES = [(1, 1, 4), (1, 2, 2), (2, 1, 2)]
STEPS = 4


class Normalized(m.Model):
    """BatchNorm after the experts takes their NaN into its buffers."""

    def __init__(self, layers=2):
        super().__init__(layers)
        self.norm = nn.BatchNorm1d(m.HIDDEN, affine=False)

    def finish(self, x):
        return super().finish(x.float() + self.norm(x.float()))


def bad_id(model, layer=1):
    return model.blocks[layer].experts.register_forward_pre_hook(lambda _, args: (args[0], args[1] * 0 + 99, args[2]))


def spoiled(model, rank, culprit=CULPRIT, layer=1):
    return bad_id(model, layer) if rank == culprit else contextlib.nullcontext()


@dataclasses.dataclass
class Loop:
    """A training loop that calls `zero_grad` only after a step that it takes or skips, and one fault in it."""

    micro_batches: int = 1
    no_sync: bool = False
    clip: bool = False
    skip_nan: bool = False  # by the norm if it clips, and else by the loss
    scaler: bool = False
    fused: bool = False
    check: bool = False
    masters: bool = False
    evaluation: bool = False
    teacher: bool = False
    where: str = "student"
    step: int = 1
    micro_batch: int = 0
    layers: int = 1
    layer: int = 0
    rank: int = CULPRIT

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)
        flags = ("no_sync", "clip", "skip_nan", "scaler", "fused", "check", "masters", "evaluation", "teacher")
        loop = cls(rng.randint(1, 2), **{flag: rng.random() < (0.2 if flag == "check" else 0.4) for flag in flags})
        loop.masters &= not loop.scaler
        loop.where = rng.choice(["student", "student", *(name for name in flags[-2:] if getattr(loop, name))])
        loop.step, loop.micro_batch = rng.randrange(STEPS - 2), rng.randrange(loop.micro_batches)
        loop.layers, loop.layer, loop.rank = 2, rng.randrange(2), rng.randrange(m.RANKS)
        return loop


class Run:
    def __init__(self, loop, rank, device, shape, stack):
        self.loop, self.rank, self.device, self.faulty = loop, rank, device, False
        self.model = Normalized(loop.layers)
        self.group = stack.enter_context(m.spread(self.model, device, shape))
        if loop.teacher:
            self.teacher = m.Model(loop.layers).requires_grad_(False).eval()
            stack.enter_context(m.spread(self.teacher, device, shape))
        self.own = list(self.model.parameters())
        self.stepped = [each.detach().clone().requires_grad_() for each in self.own] if loop.masters else self.own
        self.optimizer = torch.optim.AdamW(self.stepped, fused=loop.fused or None)
        self.scaler = torch.amp.GradScaler(device, init_scale=4.0, enabled=loop.scaler)

    def call(self, model, where, step, micro=0):
        loop, self.point = self.loop, f"{where} {micro}"
        now = self.faulty and (where, step) == (loop.where, loop.step)
        now &= micro == loop.micro_batch or where == "evaluation"
        with spoiled(model, self.rank, loop.rank if now else None, loop.layer):
            return model(*m.batch((step * 2 + micro) * m.RANKS + self.rank, 8, self.device))

    def train(self, step):
        """Whether the step was taken."""
        loop, total = self.loop, 0
        for micro in range(loop.micro_batches):
            self.model.set_requires_gradient_sync(not loop.no_sync or micro == loop.micro_batches - 1)
            with torch.no_grad():
                target = self.call(self.teacher, "teacher", step, micro) / 2 if loop.teacher else 0
            loss = (self.call(self.model.train(), "student", step, micro) - target).abs()
            self.scaler.scale(loss).backward()
            total = total + loss.detach()
        if loop.check:
            self.point = "check"
            self.group.check()
        for master, parameter in zip(self.stepped, self.own, strict=True) if loop.masters else ():
            master.grad = parameter.grad.clone() if master.grad is None else master.grad + parameter.grad
        if loop.clip:
            self.scaler.unscale_(self.optimizer)
            total = torch_ep.clip_grad_norm_(self.stepped, 1.0)
        elif loop.skip_nan:
            dist.all_reduce(total)
        self.point, taken = "step", bool(total.isfinite()) or not (loop.skip_nan or loop.scaler)
        if taken or loop.scaler:
            scale = self.scaler.get_scale()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            taken = self.scaler.get_scale() == scale
        self.optimizer.zero_grad()
        self.model.zero_grad()
        with torch.no_grad():
            for master, parameter in zip(self.stepped, self.own, strict=True) if loop.masters else ():
                parameter.copy_(master)
        return taken

    def evaluate(self, step):
        if self.loop.evaluation:
            with torch.no_grad():
                self.call(self.model.eval(), "evaluation", step)
            self.model.reshard()

    def state(self):
        moments = [value for each in self.stepped for value in self.optimizer.state[each].values()]
        return [getattr(each, "to_local", each.detach)() for each in (*self.own, *self.model.buffers(), *moments)]


def plant(rank, device, shape, loop):
    """Returns where the fault raised, and the steps that were taken."""
    raised, taken = [], []
    with contextlib.ExitStack() as stack:
        run = Run(loop, rank, device, shape, stack)
        run.faulty = True
        for step in range(STEPS):
            try:
                taken += [step] * run.train(step)
                run.evaluate(step)
            except torch_ep.RoutingError as error:
                assert f"rank {loop.rank} passed expert id 99" in str(error)
                raised.append((step, run.point))
                run.group.reset()
        disturbed = run.state()
    with contextlib.ExitStack() as stack:
        run = Run(loop, rank, device, shape, stack)
        assert all(run.train(step) for step in taken)
        torch.testing.assert_close(disturbed, run.state(), rtol=0, atol=0, msg=lambda text: f"{loop}: {text}")
    return raised, taken


def assert_loud(ranks, device, shape, loop):
    first, *others = m.on_ranks(ranks, plant, device, shape, loop)
    assert all(other == first for other in others), loop
    [(step, point)], taken = first
    lost = set(range(STEPS)) - set(taken)
    assert step in (loop.step, loop.step + 1), loop
    assert lost == (set() if loop.where == "evaluation" else {loop.step, step}), loop
    return step, point


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("device", m.DEVICES)
def test_a_fault_at_a_random_place_in_a_random_loop(ranks, device, seed):
    assert_loud(ranks, device, MESHES[seed % 3], Loop.draw(seed))


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3, 24))
def test_more_random_loops(ranks, seed):
    assert_loud(ranks, "cpu", MESHES[seed % 3], Loop.draw(seed))


LOOPS = {
    "check and continue": ((2, 1, 2), Loop(2, no_sync=True, check=True), (1, "check")),
    "master copies": ((1, 1, 4), Loop(masters=True, step=0), (0, "step")),
    "teacher": ((2, 1, 2), Loop(2, no_sync=True, teacher=True, where="teacher", micro_batch=1), (1, "teacher 1")),
    "micro-batches raise at the step": ((1, 2, 2), Loop(2, clip=True), (1, "step")),
    "skips on a NaN norm": ((1, 1, 4), Loop(clip=True, skip_nan=True), (2, "student 0")),
    "scaler": ((2, 1, 2), Loop(2, scaler=True), (2, "student 0")),
    "scaler, fused": ((1, 1, 4), Loop(scaler=True, fused=True, clip=True), (1, "step")),
    "evaluation": ((2, 1, 2), Loop(evaluation=True, where="evaluation"), (1, "evaluation 0")),
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("device", m.DEVICES)
def test_where_each_loop_raises(ranks, device, name):
    shape, loop, expected = LOOPS[name]
    assert assert_loud(ranks, device, shape, loop) == expected


def in_closure(rank, device):
    model = m.Model()
    with m.spread(model, device, (1, 2, 2)) as group:
        optimizer, before = m.sgd(model.parameters()), m.weights(model)

        def closure():
            model(*m.batch(rank, 8, device)).backward()

        for step in lambda: optimizer.step(closure), lambda: optimizer.step(closure=closure):
            with spoiled(model, rank), pytest.raises(torch_ep.RoutingError, match="rank 3"):
                step()
            for again in optimizer.step, group.check, closure:  # until reset
                with pytest.raises(torch_ep.RoutingError, match="rank 3"):
                    again()
            group.reset()
        torch.testing.assert_close(m.weights(model), before, rtol=0, atol=0)


def test_a_fault_inside_the_optimizers_closure(ranks):
    m.on_ranks(ranks, in_closure, "cpu")


def too_long(rank, device, how):
    model = m.Model(layers=1).to(device, m.DTYPES[device]).eval()
    with m.spread(model, device, (2, 1, 2), fsdp=False) as group, torch.inference_mode():
        torch.compiler.reset()
        call = model if how == "eager" else torch.compile(model, backend="eager", fullgraph=how == "one graph")

        def run(tokens):
            x, scores = m.batch(rank, tokens, device)
            result = call(x.to(m.DTYPES[device]), scores)
            if how == "one graph":  # Nothing can raise from inside it.
                group.check()
            return result

        with pytest.raises(torch_ep.CapacityError, match="rank 3 passed 33 tokens"):
            run(m.MAX_TOKENS + (rank == CULPRIT))
        group.reset()
        assert run(m.MAX_TOKENS + (rank == CULPRIT) * (-1 if how == "eager" else 0)).isfinite()


@pytest.mark.parametrize(
    ("device", "how"),
    [("cpu", "eager"), ("cpu", "compiled"), ("cpu", "one graph"), pytest.param("cuda", "eager", marks=pytest.mark.gpu)],
)
def test_inference_raises_on_every_replica(ranks, device, how):
    m.on_ranks(ranks, too_long, device, how)


def late(rank, device):
    model = m.Model(layers=1)
    with m.spread(model, device, (2, 1, 2)) as group:  # so that the short timeout does not span a compile
        model(*m.batch(rank, 8, device)).backward()
        torch_ep.clip_grad_norm_(model.parameters(), 1.0)
        group.check()
    for before in "backward", "clip", "step":
        model = m.Model(layers=1)
        with m.spread(model, device, (2, 1, 2), timeout=3) as group:
            optimizer, weights = m.sgd(model.parameters()), m.weights(model)

            def reach(point, before=before):
                time.sleep(4.5 * (rank == CULPRIT and point == before))

            hook = model.blocks[0].experts.register_forward_hook(
                lambda module, args, y: y.register_hook(lambda grad: reach("backward")) and None
            )
            with hook:
                model(*m.batch(rank, 8, device)).backward()
            reach("clip")
            torch_ep.clip_grad_norm_(model.parameters(), 1.0)
            reach("step")
            with pytest.raises(torch_ep.PeerTimeoutError, match="rank 3 did not reach"):
                optimizer.step()
            dist.barrier()
            group.reset()
            torch.testing.assert_close(m.weights(model), weights, rtol=0, atol=0)
            model(*m.batch(rank, 8, device)).backward()
            optimizer.step()
            assert all(weight.isfinite().all() for weight in m.weights(model).values())


@pytest.mark.parametrize("device", m.DEVICES)
def test_a_late_rank_is_named_wherever_it_lingers(ranks, device):
    m.on_ranks(ranks, late, device)


def late_to_grow(rank, device):
    """With no `max_tokens`, the ranks of each replica meet before every forward."""
    model, batch = m.Model(layers=1), m.batch(rank, 8, device)
    with m.spread(model, device, (2, 1, 2), max_tokens=None) as group:
        optimizer, meeting = m.sgd(model.parameters()), group._members._meeting
        model(*batch).backward()
        good = m.gradients(model)
        meeting.timeout, agree = 0.2, group._members.agree
        with mock.patch.object(group._members, "agree", lambda *args: time.sleep(rank == CULPRIT) or agree(*args)):
            model(*batch).backward()
        with pytest.raises(torch_ep.PeerTimeoutError, match="rank 3 did not reach the model's forward"):
            optimizer.step()
        meeting.timeout = 120
        group.reset()
        model(*batch).backward()
        torch.testing.assert_close(m.gradients(model), good, rtol=0, atol=0)


def test_a_rank_that_is_late_to_size_the_workspace_fails_the_step_on_every_replica(ranks):
    m.on_ranks(ranks, late_to_grow, "cpu")


def interrupted(rank, device):
    model = m.Model(layers=1)
    with m.spread(model, device, (2, 1, 2)) as group:
        optimizer, parameters = m.sgd(model.parameters()), list(model.parameters())
        for wait in optimizer.step, group.check, lambda: torch_ep.clip_grad_norm_(parameters, 1.0), group.reset:
            model(*m.batch(rank, 8, device)).backward()
            if rank == CULPRIT:
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                with pytest.raises(KeyboardInterrupt):
                    wait()
            dist.barrier()
            group.reset()
            assert all(parameter.grad is None for parameter in parameters)
        model(*m.batch(rank, 8, device)).backward()
        optimizer.step()


def test_ctrl_c_ends_each_wait_and_reset_undoes_the_step(ranks):
    m.on_ranks(ranks, interrupted, "cpu")


def killed(rank, folder):
    model = m.Model(layers=1)
    group = m.spread(model, "cpu", (1, 1, 2), timeout=2)
    model(*m.batch(rank, 8, "cpu")).backward()
    dist.barrier()
    if rank == 1:
        os._exit(0)
    for name, wait in ("step", m.sgd(model.parameters()).step), ("reset", group.reset):
        with pytest.raises(torch_ep.PeerTimeoutError) as caught:
            wait()
        (folder / name).write_text(str(caught.value))
    group.close()


def test_a_rank_that_dies_before_the_step_is_named(forks, tmp_path):
    pool = Pool(2, "cpu", "gloo", forks)
    with mock.patch.object(pool, "_receive"), pool:  # which would end the survivor as soon as its peer is gone
        pool.run(killed, (tmp_path,), 60)
    assert "rank 1 did not reach optimizer.step() within 2 s" in (tmp_path / "step").read_text()
    assert "rank 1 did not reach reset() within 2 s" in (tmp_path / "reset").read_text()


@contextlib.contextmanager
def counting_waits(device):
    """Yields a list that gets one entry whenever the host waits for the device."""
    waits, settle = [], Entry.settled_fault

    def settled_fault(entry):
        waits.append("for the ops")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
        fault = settle(entry)
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("error")
        return fault

    with mock.patch.object(Entry, "settled_fault", settled_fault), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("error")
            yield waits
        finally:
            if device == "cuda":
                torch.cuda.set_sync_debug_mode("default")


def waits_per_step(rank, device):
    model, batch, seen = Normalized(layers=1), m.batch(rank, 8, device), []
    with m.spread(model, device, (2, 1, 2)) as group:
        optimizer, meeting = torch.optim.AdamW(model.parameters()), group._guard._meeting
        model(*batch).backward()  # compiles the kernels, and connects
        torch_ep.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        for _ in range(3):
            with counting_waits(device) as waits, mock.patch.object(meeting, "gather", wraps=meeting.gather) as gather:
                for _ in range(3):
                    model(*batch).backward()
                torch_ep.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            seen.append((len(waits), gather.call_count))
    return seen


@pytest.mark.parametrize("device", m.DEVICES)
def test_a_step_waits_for_the_device_once_and_micro_batches_do_not_meet(ranks, device):
    # Until it has seen two steps of three micro-batches, the guard takes the later two for steps that were skipped.
    assert m.on_ranks(ranks, waits_per_step, device) == [[(1, 4), (1, 4), (1, 2)]] * m.RANKS


def still_guarded(rank, device, how):
    model = Normalized()
    root = nn.ModuleList([*model.blocks, model.first, model.norm]) if how == "never called" else model
    with m.spread(root, device, (2, 1, 2), fsdp=False) as group:
        if how == "copy":
            model = copy.deepcopy(copy.deepcopy(model))
        del root
        gc.collect()
        with spoiled(model, rank):
            model(*m.batch(rank, 8, device)).backward()
        if how == "closed":  # Ranks 0 and 1 have no fault of their own.
            group.close()
        for part in model.blocks[1].experts, model.blocks[0].dense:
            with pytest.raises(torch_ep.RoutingError, match="rank 3"):
                m.sgd(part.parameters()).step()
        assert all(parameter.grad is None for parameter in model.parameters())
        assert model.norm.running_mean.isfinite().all()
        assert how == "never called" or not model.norm.running_mean.any()


@pytest.mark.parametrize("how", ["copy", "never called", "closed"])
def test_the_guard_follows_the_experts(ranks, how):
    m.on_ranks(ranks, still_guarded, "cpu", how)


def other_callers(rank, device):
    model, unrelated = m.Model(layers=1), torch.zeros(1, requires_grad=True)
    with m.spread(model, device, (2, 1, 2)) as group:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.5)
        with spoiled(model, rank, layer=0):
            model(*m.batch(rank, 8, device)).backward()
        model.zero_grad()
        get_optimizer_state_dict(model, optimizer)  # steps once, at a learning rate of 0
        with pytest.raises(torch_ep.RoutingError):
            optimizer.step()
        assert optimizer.param_groups[0]["lr"] == 0.5
        group.reset()
        if rank == 0:  # While the model is idle, another one's optimizer is no collective.
            m.sgd([unrelated]).step()
        with pytest.raises(torch_ep.OutOfStepError, match=r"check\(\)"):
            (group.check if rank == 0 else optimizer.step)()


def test_steps_that_are_not_the_loops_own(ranks):
    m.on_ranks(ranks, other_callers, "cpu")


def saved_whole_then_closed(rank, device):
    model = m.Model()
    with m.spread(model, device, (1, 1, 4), fsdp=False):
        with pytest.raises(TypeError, match=r"cannot be pickled.*state dict"):
            torch.save(model, io.BytesIO())
        model(*m.batch(rank, 8, device)).backward()
    before = m.whole(model.first.weight)
    m.sgd(model.parameters()).step()
    assert not torch.equal(model.first.weight, before)


def test_a_model_refuses_pickling_and_a_good_step_survives_close(ranks):
    m.on_ranks(ranks, saved_whole_then_closed, "cpu")


@pytest.mark.parametrize("how", ["optimizer", "by hand", "frozen by gc"])
def test_the_same_recovery_on_a_group_of_ones_own(how):
    experts, (x, scores) = torch_ep.nn.Experts(m.EXPERTS, m.HIDDEN, 8), m.batch(0, 8, "cpu")
    (weights, ids), before = scores.softmax(1).topk(m.TOP_K), experts.down_proj.clone()
    optimizer = None if how == "by hand" else m.sgd(experts.parameters())
    if how == "frozen by gc":
        gc.collect()
        gc.freeze()
    stale = (base := experts.down_proj * 1).unbind()  # Autograd refuses to say anything about these views.
    base += len(stale)
    sizes = dict(num_experts=m.EXPERTS, top_k=m.TOP_K, hidden=m.HIDDEN, max_tokens=8)
    with torch_ep.ExpertGroup(**sizes, device="cpu", on_fault="defer") as group:
        for shift in 99, 0, 0:
            torch_ep.mega_moe(x, ids + shift, weights, *experts.parameters(), group).sum().backward()
            try:
                group.check()
            except torch_ep.RoutingError:
                group.reset()
                continue
            if optimizer is None:
                for parameter in experts.parameters():
                    parameter.data -= 0.02 * parameter.grad
            else:
                optimizer.step()
            experts.zero_grad()
    assert not torch.equal(experts.down_proj, before)
    assert all(parameter.isfinite().all() for parameter in experts.parameters())
