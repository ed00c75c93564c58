"""Tap torch wherever the function mode cannot see, and take every tap off again."""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradclinic.diagnosis.recording import attributes, building
from gradclinic.diagnosis.recording import torch_internals as internals
from gradclinic.diagnosis.recording.backward_passes import BackwardPass
from gradclinic.diagnosis.recording.calls import CallWatcher
from gradclinic.diagnosis.recording.cuts import How
from gradclinic.diagnosis.recording.functions import FunctionCall
from gradclinic.diagnosis.recording.patches import Patch
from gradclinic.diagnosis.recording.record import Failure, Record, is_due
from gradclinic.diagnosis.recording.writes import Route, Write

Original = Callable[..., Any]

COMPILED = "Code inside torch.compile was not watched. Run once without it to check that part."
SCRIPTED = "Code inside TorchScript was not watched. Run once without it to check that part."
THREADS = "Code in other threads, such as DataParallel's replicas, was not watched."


class Recorder:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._mode = CallWatcher(record)
        self._thread = threading.get_ident()
        self._handles: list[Any] = []
        self._paused_step: list[Any] | None = None
        self._compiled_call: tuple[FrameType, Any] | None = None
        self._compiler_patch: Patch | None = None
        self._is_on = False
        taps = [
            (*internals.ENGINE, self._backward),
            (torch.autograd.Function, "apply", self._custom_function),
            (torch.inference_mode, "__enter__", self._inference_mode),
            (torch.overrides, "has_torch_function", self._has_torch_function),
            (torch.utils, "swap_tensors", self._swap_tensors),
            (torch, "from_numpy", self._after(building.from_numpy)),
            (*internals.VARIABLE_CALL, self._after(building.made_variable)),
            (nn.Parameter, "__new__", self._after(building.made_parameter)),
            (nn.Module, "__init__", self._after(building.made_module)),
            (nn.Module, "__setattr__", self._set_attribute),
            (nn.Module, "add_module", self._set_attribute),
            (nn.Module, "zero_grad", self._zero_grad),
            (Optimizer, "zero_grad", self._zero_grad),
            (Optimizer, "__init__", self._new_optimiser),
            (*internals.BUFFER_BROADCAST, self._broadcast_buffers),
            (torch, "compile", self._out_of_sight(None)),
            (torch.jit, "script", self._out_of_sight(SCRIPTED)),
            (torch.jit, "trace", self._out_of_sight(SCRIPTED)),
        ]
        self._patches = [Patch(owner, name, self._here(tap)) for owner, name, tap in taps]

    def start(self) -> None:
        self._thread = threading.get_ident()
        self._record.sites.stop_at(sys._getframe(1))
        self._turn_on([])

    def stop(self) -> None:
        self._turn_off()
        self._paused_step = self._compiled_call = None
        if self._compiler_patch:
            self._compiler_patch.turn_off()
        self._record.close()

    def _turn_on(self, modes_above: list[Any] | None) -> None:
        self._is_on = True
        for patch in self._patches:
            patch.turn_on()
        self._watch_compiler()
        self._handles = [
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ]
        self._record.module_calls.turn_on()
        if modes_above is not None:
            internals.insert_mode(self._mode, modes_above)

    def _turn_off(self) -> list[Any] | None:
        self._is_on = False
        self._record.shared.stop_following()
        self._record.module_calls.turn_off()
        for handle in self._handles:
            handle.remove()
        for patch in reversed(self._patches):
            patch.turn_off()
        return internals.remove_mode(self._mode)

    def _here(self, tap: Original) -> Original:
        """A patch is seen by every thread, but the record follows only one."""

        def around(original: Original, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if threading.get_ident() != self._thread or internals.in_function_transform():
                if tap == self._backward and threading.get_ident() != self._thread:
                    self._record.unseen[THREADS] = None
                if tap != self._has_torch_function:
                    return original(*args, **kwargs)
            # Above this frame is the patch's own, and above that the caller.
            return tap(original, sys._getframe(2), *args, **kwargs)

        return around

    def _quietly(self, action: Callable[..., Any], *args: Any) -> Any:
        """Run our own code: no mode sees it, and its errors never reach the program."""
        try:
            with internals.unobserved():
                return action(*args)
        except Exception as error:
            self._record.mishap(error)
            return None

    def _after(self, note: Callable[..., None]) -> Original:
        def tap(original: Original, frame: FrameType, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self._quietly(note, self._record, frame, (*args, *kwargs.values()), result)
            return result

        return tap

    def _backward(self, original: Original, frame: FrameType, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._end_pause()
        backward = self._quietly(BackwardPass, self._record, frame, args, kwargs)
        if backward is None:
            return original(*args, **kwargs)
        self._quietly(backward.begin)
        # Torch took the mode off on the way here. Hooks and custom Functions can write, too.
        sees_hooks = self._mode not in internals.modes() and COMPILED not in self._record.unseen
        if sees_hooks:
            internals.push_mode(self._mode)
        try:
            gradients = original(*args, **kwargs)
        except Exception as error:
            self._quietly(backward.fail, error)
            raise
        finally:
            backward.leave()
            if sees_hooks:
                internals.remove_mode(self._mode)
        self._quietly(backward.end, gradients)
        return gradients

    def _custom_function(
        self, original: Original, frame: FrameType, function: type, /, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True
        call = self._quietly(FunctionCall, self._record, function, args, frame)
        result = None
        try:
            result = original(function, *args, **kwargs)
        finally:
            if call is not None:
                self._quietly(call.finish, result)
        return result

    def _inference_mode(self, original: Original, frame: FrameType, context: Any) -> None:
        if context.mode:
            self._quietly(attributes.enter_block, self._record, How.INFERENCE, frame)
        original(context)

    def _has_torch_function(self, original: Original, _: FrameType, tensors: Any) -> bool:
        """Attention layers leave their fast path under any mode, and then give other numbers."""
        ours = [mode for mode in internals.modes() if isinstance(mode, CallWatcher)]
        removed = [(mode, internals.remove_mode(mode)) for mode in ours]
        try:
            return original(tensors)
        finally:
            for mode, above in reversed(removed):
                internals.insert_mode(mode, above or [])

    def _swap_tensors(self, original: Original, _: FrameType, t1: Any, t2: Any) -> None:
        """Torch refuses to swap a tensor that has a weak reference."""
        record = self._record
        leaves = record.leaves
        for table in (
            leaves.table,
            leaves.uncleared,
            record.cuts.trails,
            record.module_calls.changed,
        ):
            table.drop(t1)
            table.drop(t2)
        original(t1, t2)

    def _set_attribute(
        self, original: Original, frame: FrameType, owner: nn.Module, /, *args: Any, **kwargs: Any
    ) -> None:
        self._quietly(building.set_attribute, self._record, frame, owner, *args, *kwargs.values())
        original(owner, *args, **kwargs)

    def _zero_grad(
        self, original: Original, frame: FrameType, owner: Any, set_to_none: bool = True
    ) -> None:
        self._end_pause()
        self._quietly(building.cleared, self._record, frame, owner)
        # Setting each gradient to None needs no watching, and through the mode it is slow.
        above = internals.remove_mode(self._mode) if set_to_none else None
        try:
            original(owner, set_to_none)
        finally:
            if above is not None:
                internals.insert_mode(self._mode, above)

    def _new_optimiser(
        self, original: Original, frame: FrameType, optimiser: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        __tracebackhide__ = True
        record = self._record
        site = record.sites.at(building.outside_constructors(frame, optimiser), "optimiser")
        try:
            original(optimiser, *args, **kwargs)
        except ValueError as error:
            given = building.tensors_offered(error)
            self._quietly(record.listener.on_failure, Failure(str(error), site, given))
            raise
        self._quietly(building.made_optimiser, record, optimiser, site)
        self._watch_compiler()

    def _before_step(self, optimiser: Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        self._end_pause()
        record = self._record
        record.running_step = record.sites.at(sys._getframe(1), "step")
        has_closure = any(callable(arg) for arg in (*args[1:], *kwargs.values()))
        # What a stock step does is known, and it makes more calls than the whole forward pass.
        if type(optimiser).__module__.startswith("torch.optim.") and not has_closure:
            self._paused_step = internals.remove_mode(self._mode)

    def _after_step(self, optimiser: Optimizer, args: Any, kwargs: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        record = self._record
        site = record.running_step or record.sites.at(sys._getframe(1), "step")
        record.running_step = None
        self._end_pause()
        holder = self._quietly(record.leaves.stepped, optimiser, site)
        if holder is not None:
            record.wants_walk |= holder.last_step.route is Route.FUSED_STEP and (
                record.clock.is_mid_step
            )
            site.count += 1
            if is_due(site.count):
                self._quietly(record.listener.on_step, holder)

    def _end_pause(self) -> None:
        """Also called before other events, since a step that raises never reaches its hook."""
        if self._paused_step is not None:
            internals.insert_mode(self._mode, self._paused_step)
            self._paused_step = self._record.running_step = None

    def _broadcast_buffers(
        self, original: Original, frame: FrameType, ddp: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        original(ddp, *args, **kwargs)
        record = self._record
        write = Write(record.sites.at(frame, "DDP"), record.clock.tick(), Route.BROADCAST)
        with internals.unobserved():
            for buffer in ddp.module.buffers():
                record.writes.memory(buffer).writes.append(write)

    def _out_of_sight(self, blind_spot: str | None) -> Original:
        """Compilers read the functions that they meet, so they must meet torch's own."""

        def tap(original: Original, frame: FrameType, /, *args: Any, **kwargs: Any) -> Any:
            if blind_spot and self._record.sites.at(frame, "script").is_direct:
                self._record.unseen[blind_spot] = None
            above = self._turn_off()
            try:
                return original(*args, **kwargs)
            finally:
                self._turn_on(above)

        return tap

    def _watch_compiler(self) -> None:
        compiler = internals.compiler()
        if self._compiler_patch is None and hasattr(compiler, internals.COMPILER_SWITCH):
            self._compiler_patch = Patch(compiler, internals.COMPILER_SWITCH, self._switch)
            self._compiler_patch.turn_on()

    def _switch(self, original: Original, callback: Any) -> Any:
        """Step aside for as long as compiled code runs."""
        if threading.get_ident() == self._thread:
            if callback is not None and self._is_on:
                self._record.unseen[COMPILED] = None
                self._compiled_call = sys._getframe(2), self._turn_off()
            elif self._compiled_call and self._compiled_call[0] is sys._getframe(2):
                self._turn_on(self._compiled_call[1])
                self._compiled_call = None
        return original(callback)
