"""Makes a fault loud: all ranks of the mesh raise it at one point, and the failed step leaves nothing behind.

Ops only return NaN, since a rank that raised in one would strand the others in FSDP's collectives. The hosts *agree*,
by telling each other their faults, at these points:

- `step()` of an optimizer, and `check()`;
- the end of a pass without gradients;
- the start of a pass with gradients, if a step is overdue.

A *pass* is one call of the model, or of a pipeline's schedule: inside that, the stages wait for each other.
"""

import functools
import itertools
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from torch_ep._compat import autograd, eager, fsdp, optimizers, pipelining
from torch_ep._group import ExpertGroup
from torch_ep._meeting import Meeting
from torch_ep.backends._faults import Error, Fault
from torch_ep.training import _rollback
from torch_ep.training._slices import Slices

_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()


def guard(
    model: nn.Module | Iterable[nn.Module], group: ExpertGroup, mesh: DeviceMesh, slices: Slices | None = None
) -> "Guard":
    """Collective over `mesh`, which has all ranks that hold the model, those of other stages ("pp") included.

    `model` is the module that users call, or one for each of this rank's stages. Guard it after `fully_shard`.
    `slices` are its experts', under tensor parallelism.
    """
    _install_step_hook()
    made = Guard(group, mesh, slices)
    for root in [model] if isinstance(model, nn.Module) else model:
        made.watch(root)
    if made.stages is not None or mesh.size() < dist.get_world_size():
        pipelining.wrap_schedules(_around_schedule)
    group._guard = made
    _guards.add(made)
    return made


class Guard:
    """One group and the models that run on it. The group keeps it alive."""

    def __init__(self, group: ExpertGroup, mesh: DeviceMesh, slices: Slices | None) -> None:
        self.group, self._slices = group, slices
        self.ranks = tuple(sorted(mesh.mesh.flatten().tolist()))
        knows_stages = "pp" in (mesh.mesh_dim_names or ())
        self.stages = mesh["pp"] if knows_stages and mesh["pp"].size() > 1 else None
        self._may_be_a_stage = not knows_stages and mesh.size() < dist.get_world_size()
        self._meeting = Meeting(self.ranks, group._config.timeout, "parallelize()") if len(self.ranks) > 1 else None
        self._error: Exception | None = None  # that was raised, until `reset`
        newest = max((each._serial for each in _guards), default=0)
        self._serial: int = max(self._gather(newest, "parallelize()")) + 1  # orders guards alike on all ranks

        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # those that have agreed here
        self._checked: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()  # with so many tensors
        self._buffers = _rollback.Buffers()
        self._entry = group._entry()
        self._calls = self._entry.calls  # of ops, at the last agreement
        self._called = False  # whether a root has run since then
        self._in_step = False  # whether one has run with gradients since the last step
        self._passes = 0  # with gradients, since the last step
        self._last_passes: deque[int] = deque(maxlen=2)  # of the last steps. One alone may span a skipped step
        self._clipped = False

    def watch(self, root: nn.Module) -> None:
        self._modules.update(root.modules())
        self._buffers.save(self._modules, exact=False)
        root.register_forward_pre_hook(eager.OutsideGraphs(self._enter_root), prepend=True)
        root.register_forward_hook(eager.OutsideGraphs(self._exit_root))
        root.register_forward_hook(eager.OutsideGraphs(_outermost.leave), always_call=True)

    def check(self) -> None:
        self.agree("check()")
        for each in self._family():
            if not each._optimizers:  # The caller updates the weights by other means.
                each._end_step()

    def reset(self) -> None:
        family, timed_out = self._family(), self._meeting is not None and self._meeting.fault is not None
        if self._meeting is not None:
            self._meeting.reset()
        failed = timed_out or any(each._failure(wait=True) for each in family)
        reports = self._gather((failed, [each._id for each in family]), "reset()")
        failed = any(theirs for theirs, _ in reports)
        held = {rank: ids for rank, (_, ids) in zip(self.ranks, reports, strict=True)}
        for each in family:
            # Garbage collection may have taken a dropped model on some ranks only.
            if all(each._id in held[rank] for rank in each.ranks):
                if each is not self and each._meeting is not None:
                    each._meeting.reset()
                each._entry.reset()
                each._error = None
                if failed:
                    each._roll_back()
        if failed:  # An optimizer that holds master copies is unknown here until its first step.
            optimizers.drop_gradients_with_nan()

    def agree(self, point: str, *, wait: bool = True, optimizer: Optimizer | None = None) -> None:
        """Collective. Raises on all ranks or on none. `wait` includes the ops that the device has yet to run."""
        family = self._family()
        if optimizer is not None:
            self._optimizers.add(optimizer)
            self._warn_of_other_stages()
        error = self._error or self._exchange(family, point, wait)
        for each in family:
            if wait:
                each._called, each._calls = False, each._entry.calls
            if error is not None:
                each._error, each.group._lifetime.raised = error, True
                each._roll_back()
        if error is not None:
            raise type(error)(*error.args)

    def all_reach_clipping(self) -> bool:
        """Collective. Gives the collectives that follow a deadline. If it passes, the next agreement raises that."""
        self._clipped = True
        self._warn_of_other_stages()
        try:
            self._gather(None, "clip_grad_norm_()")
        except Error:
            return False
        return True

    def infer(self, call: Callable[[], Any]) -> Any:
        """`call()` as one pass without gradients. A root that is compiled whole skips the hooks that agree."""
        if not _outermost.enter(self):
            return call()
        try:
            self._begin_pass(training=False)
            result = call()
        finally:
            _outermost.leave(self)
        self._end_pass(training=False)
        return result

    @property
    def open(self) -> bool:
        return not self.group._lifetime.closed

    def holds_any(self, ids: set[int]) -> bool:
        return any(id(each) in ids for module in self._modules for each in module.parameters(recurse=False))

    @property
    def _id(self) -> tuple[int, int]:
        return self._serial, self.ranks[0]

    def _family(self) -> list["Guard"]:
        """The guards that this one speaks for, since a teacher's NaN is its student's too."""
        ranks = set(self.ranks)
        family = [each for each in _guards if each is not self and each.open and ranks.issuperset(each.ranks)]
        return sorted([self, *family], key=lambda each: each._serial)

    def _warn_of_other_stages(self) -> None:
        """Nothing tells a pipeline with a scheduler of the caller's own from separate models on separate ranks."""
        if self._may_be_a_stage:
            self._may_be_a_stage = False
            warnings.warn(
                f"this model's mesh has {len(self.ranks)} of the job's ranks, so its gradient norm and its faults "
                'cover only those. If other ranks hold other stages of it, pass the whole mesh, with a dimension "pp"; '
                'if none does, say so with a "pp" of size 1',
                stacklevel=2,
            )

    def _gather(self, value: Any, point: str) -> list[Any]:
        if self._meeting is None or not dist.is_initialized():
            return [value]
        return self._meeting.gather(value, point)

    def _exchange(self, family: list["Guard"], point: str, wait: bool) -> Exception | None:
        # If a rank is missing already, the device may be waiting for it in a collective with no deadline.
        wait &= self._meeting is None or self._meeting.fault is None
        own = next(filter(None, (each._failure(wait) for each in family)), None)
        sliced = {each._id: each._slices for each in family if each._slices and wait and not own}
        try:
            told = self._gather((own, {key: slices.report() for key, slices in sliced.items()}), point)
        except Error as error:
            told = [(own or error, {})]  # A fault in an op is why a peer is missing here.
        failures = [failure for failure, _ in told if failure is not None] or [
            wrong for key, slices in sliced.items() if (wrong := slices.compare(each.get(key) for _, each in told))
        ]
        confessed = (each for each in failures if isinstance(each, Fault) and each.rank == each.reporter)
        first = next(itertools.chain(confessed, failures), None)  # The rank at fault knows best what happened.
        return first.error() if isinstance(first, Fault) else first

    def _failure(self, wait: bool) -> Fault | Exception | None:
        in_an_op = self.group._pending_fault if wait else self._entry.fault
        return self._error or self.group._members.fault() or in_an_op()

    def _roll_back(self) -> None:
        _rollback.drop_gradients(self._modules, self._optimizers)
        self._buffers.restore()
        if self._slices is not None:
            self._slices.forget()
        self._in_step, self._passes, self._clipped = False, 0, False

    def _end_step(self) -> None:
        if self._passes:
            self._last_passes.append(self._passes)
        # Users may go around the root and its hooks. Then this is the last moment at which the buffers are known good.
        self._buffers.save(() if self._in_step else self._modules, exact=False)
        self._in_step, self._passes, self._clipped = False, 0, False

    def _needs(self, optimizer: Optimizer, held: set[int]) -> bool:
        """Whether this step must agree. One of an unrelated optimizer need not, if the model has been idle."""
        ran = self._called or self._calls != self._entry.calls
        if not self.open:
            return (ran or self._error is not None) and self.holds_any(held)
        # A CUDA graph runs the model unseen, so being idle does not excuse the model's own optimizers.
        return ran or optimizer in self._optimizers or self.holds_any(held)

    def _refuse_gathered(self, optimizer: Optimizer, held: set[int]) -> None:
        """FSDP gives its gathered copies no gradient, so those parameters would silently never train."""
        if self._checked.get(optimizer) == len(held):
            return
        modules = (module for each in self._family() for module in each._modules)
        if names := [name for module in modules for key, name in fsdp.gathered_copies(module).items() if key in held]:
            raise ValueError(
                f"the optimizer holds a gathered copy of {min(names)}, which FSDP left in the model after a forward "
                "without a backward, and which would never train; build the optimizer before the model's first "
                "forward, or first call reshard() on each of its FSDPModules"
            )
        self._checked[optimizer] = len(held)

    def _begin_pass(self, training: bool) -> None:
        # Nothing tells a skipped step from a micro-batch but clipping, and how many passes earlier steps have had.
        overdue = self._clipped or self._passes >= min(self._last_passes, default=1)
        if self._error is not None or (training and overdue):
            self.agree("the model's next forward", wait=False)  # Whoever skipped a step has waited for the device.
        self._passes += training
        self._clipped = False

    def _end_pass(self, training: bool) -> None:
        if not training:
            self.agree("the end of the model's forward")
            if not self._in_step:
                self._buffers.save((), exact=False)

    def _enter_root(self, root: nn.Module) -> None:
        if not self._attends():
            return
        training = torch.is_grad_enabled()
        if _outermost.enter(root) and self.stages is None:
            self._begin_pass(training)
        self._called = True
        if not self._in_step and (training or root.training):
            self._modules.update(root.modules())  # It may be a deep copy, or have new modules.
            self._buffers.save(self._modules, exact=True)
            self._in_step = training

    def _exit_root(self, root: nn.Module) -> None:
        if self._attends() and _outermost.holds(root) and self.stages is None:
            self._end_pass(torch.is_grad_enabled())

    def _attends(self) -> bool:
        capturing = self.group._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        return self.open and not capturing and not autograd.in_backward()


class _Outermost:
    """The guarded root whose call is under way. One that it calls, such as a teacher, must not raise inside it."""

    def __init__(self) -> None:
        self._root: int | None = None

    def enter(self, root: object) -> bool:
        self._root = self._root or id(root)
        return self.holds(root)

    def holds(self, root: object) -> bool:
        return self._root == id(root)

    def leave(self, root: object = None) -> None:
        if root is None or self.holds(root):
            self._root = None


_outermost = _Outermost()


def _widest_first(guards: Iterable[Guard]) -> list[Guard]:
    """Without those that an earlier one speaks for."""
    chosen: list[Guard] = []
    for each in sorted(guards, key=lambda each: (-len(each.ranks), each._serial)):
        if not any(each in earlier._family() for earlier in chosen):
            chosen.append(each)
    return chosen


def guard_of(parameters: list[Tensor]) -> Guard | None:
    """The widest open guard whose model has one of `parameters`, or is sharded like one, as master copies are."""
    ids, meshes = set(map(id, parameters)), {getattr(each, "device_mesh", None) for each in parameters} - {None}

    def covers(each: Guard) -> bool:
        if each.holds_any(ids) or (each.stages is not None and not parameters):  # A stage may be frozen.
            return True
        own = (parameter for module in each._modules for parameter in module.parameters(recurse=False))
        return bool(meshes) and any(getattr(parameter, "device_mesh", None) in meshes for parameter in own)

    return next(iter(_widest_first(each for each in _guards if each.open and covers(each))), None)


@functools.cache
def _install_step_hook() -> None:
    # One hook for all optimizers, since the model's own does not exist yet.
    register_optimizer_step_pre_hook(_before_step)


@torch.compiler.disable
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _guards or optimizers.only_makes_state(optimizer):
        return None

    def then_agree(closure: Callable[[], Any]) -> Any:
        loss = closure()
        _agree_on_step(optimizer)
        return loss

    # A closure runs forward and backward inside the step. args[0] is the optimizer.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": functools.partial(then_agree, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], functools.partial(then_agree, args[1]), *args[2:]), kwargs
    _agree_on_step(optimizer)
    return None


def _agree_on_step(optimizer: Optimizer) -> None:
    _outermost.leave()  # Ctrl-C skips a module's hooks.
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    guards = _widest_first(each for each in _guards if each._needs(optimizer, held))
    try:
        for each in guards:
            each.agree("optimizer.step()", optimizer=optimizer)
        for each in guards:
            each._refuse_gathered(optimizer, held)
    except (Error, ValueError):
        optimizers.undo_scaled_step(optimizer)
        raise
    for each in guards:
        for member in each._family():
            member._end_step()
    if guards:
        _avoid_mixed_lists(optimizer)


def _avoid_mixed_lists(optimizer: Optimizer) -> None:
    """On a GPU an optimizer defaults to `foreach`, which refuses the experts' DTensors beside plain tensors."""
    for group in optimizer.param_groups:
        default = group.get("foreach", False) is None and not group.get("fused")
        if default and len({hasattr(each, "device_mesh") for each in group["params"] if each.grad is not None}) > 1:
            group["foreach"] = False


def _around_schedule(call: pipelining.Call) -> Any:
    modules = {module for stage in call.stages for module in stage.modules()}
    inside = [each for each in _guards if each.open and not modules.isdisjoint(each._modules)]
    if any(each.stages is None and not call.ranks <= set(each.ranks) for each in inside):
        raise ValueError(
            "this pipeline stage was parallelized on its own ranks alone, so it would not share its gradient norm or "
            'its faults with the other stages; pass every stage the whole mesh, with a dimension named "pp"'
        )
    if inside and call.training and call.splits_backward and any(map(fsdp.reshards_after_forward, call.stages)):
        raise ValueError(
            "this schedule splits backward, and then gives no gradient to a parameter that FSDP has resharded; "
            "leave reshard_after_forward out, or pass False"
        )
    guards = _widest_first(each for each in inside if each.stages is not None)
    for each in guards:
        each._begin_pass(call.training)
    result = call.run()
    for each in guards:
        each._end_pass(call.training)
    return result
