"""Declaring an operator, and the way from a call to its kernels.

An eager call looks its arguments' layout up in a cache, and skips torch's dispatcher. Whatever traces gets
the torch operator `polykernel::<name>`. docs/architecture.md has an example.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, is_grad_enabled, strided
from torch.compiler import is_dynamo_compiling

from .._compat import unused_outputs
from .._compat.modes import intercepted, is_exporting
from .._compat.tracing import flop_counter_teacher
from ..runtime import backends
from ..runtime.program import Program, is_plain, signature
from ..runtime.spirv.source import SyclSource
from . import _gradients, _library
from ._context import backend_for, dense, needs_pytorch_operators, own_operator
from ._plans import capture, new_cache, remember, tensors_in, without_launches
from ._schema import Schema
from ._shards import Shards

P = ParamSpec("P")
R = TypeVar("R")
Needs = Sequence[bool]
"""For each argument in an operator's schema, whether it needs a gradient."""
Gradients = Sequence[Tensor | None]

OPERATORS: dict[str, "Operator[..., Any]"] = {}


class Derivative(NamedTuple):
    """What autograd keeps of a call."""

    backward: Callable[..., Gradients]
    """`(*grads, *saved)` to the leading arguments' gradients. An unused output's `grad` is None."""
    saved: Sequence[Tensor | None]
    constants: Sequence[Tensor] = ()
    """The outputs that have no gradient."""


@dataclass(frozen=True)
class operator:
    """Declare the operator that a function runs on plain tensors. Its annotations give the schema.

    The function allocates its outputs and makes one `planned` call, and then runs only once for each layout.
    One that does more needs a `fake`. Arguments go by position, and a named tuple stands for its fields.
    """

    name: str = ""
    """By default the function's, without leading underscores."""
    reference: Callable[..., Any] | None = None
    """The definition, in plain PyTorch. It runs where no kernel does."""
    mutates: Sequence[str] = ()
    """The arguments that are written in place."""
    behind_one_output: Sequence[str] = ()
    """The leading tensors that get no gradient if one of several outputs is unused."""
    runs_anywhere: bool = False
    """Whether the function serves every device, dtype and size itself."""
    shards: Shards | None = None
    sycl: SyclSource | None = None

    def __call__(self, function: Callable[P, R]) -> "Operator[P, R]":
        return Operator(function, self)


class Operator(Generic[P, R]):
    """Its methods that take a function are decorators, which add to the declaration."""

    _check: Any = None
    _accepts: Any = None
    _fake: Any = None
    derive: Any = None  # The function given to `derivative`.
    _eagerly: Any = None
    _teach: Any = None

    def __init__(self, function: Callable[P, R], declared: operator) -> None:
        reference, mutates = declared.reference, declared.mutates
        self.name, self.function = declared.name or function.__name__.lstrip("_"), function
        self.reference: Any = reference
        self._schema = schema = Schema(function, mutates)
        self._shards, self._runs_anywhere = declared.shards, declared.runs_anywhere or reference is None
        self._mutated = [schema.names.index(each) for each in mutates]
        self._watched = [schema.names.index(each) for each in declared.behind_one_output]
        self._scalars, self._calls = schema.scalars, new_cache()
        self._apply = _gradients.autograd_function(self.name, self._forward, _backward)
        run, outputs = schema.taking_flat(self._run_traced), schema.taking_flat(self._outputs)
        self.traced = _library.define(self.name, schema.text, run, outputs)
        self._exported = self._call_torch
        if reference is not None and not self.name.endswith("_backward"):
            self._exported = plain = schema.taking_flat(reference)
            if not mutates:  # `run_decompositions` would leave such an operator in the program.
                self._exported = _library.exportable(self.name, schema.text, self._call_torch, outputs, plain)
        if declared.sycl:
            backends.sycl_sources[self.name] = declared.sycl
            _library.LIBRARY.impl(self.traced, run, "XPU")
        OPERATORS[self.name] = self

    def check(self, check: Callable[P, None]) -> Callable[P, None]:
        """It raises for arguments that make no sense, once for each layout.

        An operator with a check takes its public function's arguments, so a vendor's own can replace it.
        """
        self._check = check
        return check

    def accepts(self, accepts: Callable[P, bool]) -> Callable[P, bool]:
        """It is false for valid arguments that only the reference serves."""
        self._accepts = accepts
        return accepts

    def fake(self, fake: Callable[P, R]) -> Callable[P, R]:
        """It gives the outputs uninitialised. With it, the operator's function may be any Python."""
        self._fake = fake
        return fake

    def flops(self, flops: Callable[P, int]) -> Callable[P, int]:
        """It counts the GEMMs for `FlopCounterMode`."""
        self._teach = flop_counter_teacher(self.traced.overloadpacket, self._schema.taking_flat(flops))
        return flops

    def derivative(
        self, derivative: Callable[Concatenate[Needs, R, P], Derivative]
    ) -> Callable[Concatenate[Needs, R, P], Derivative]:
        """It is called after forward, with the result. Without one, autograd gets the reference."""
        self.derive = derivative
        backward, library = partial(_backward, skipped=0), _library.LIBRARY
        torch.library.register_autograd(self.traced, backward, setup_context=self._save_traced, lib=library)
        return derivative

    def extends(self, other: "Operator[..., Any]") -> None:
        """It has the other's arguments, checks and derivative, and one more option that changes none."""
        self.check(lambda *args, **_: other.validate(*args[:-1]))
        self.accepts(lambda *args, **_: other._accepts is None or other._accepts(*args[:-1]))
        self.derivative(lambda *args, **_: other.derive(*args[:-1]))

    def eagerly(self, forward: Callable[Concatenate[Needs, P], tuple[R, Derivative]]) -> None:
        """It replaces the function and `derivative` where no graph is traced, and so may hold any state."""
        self._eagerly = forward

    def backward(
        self, reference: Callable[..., list[Tensor]] | None = None
    ) -> Callable[[Callable[..., list[Tensor]]], "Operator[..., list[Tensor]]"]:
        """The usual `derivative`: an operator `<name>_backward`, which gives the gradients that are needed.

        Its parameters are `grad`, all of forward's, and any `needs_<tensor>`. Its reference is autograd's.
        """

        def declare(function: Callable[..., list[Tensor]]) -> Operator[..., list[Tensor]]:
            count = self._schema.is_option.count(False)
            rule = _gradients.ByName(self._schema.names, count, [*inspect.signature(function).parameters])
            autograds = partial(rule.reference, self.reference)
            backward = operator(f"{self.name}_backward", reference or autograds)(function)
            run = partial(rule.run, backward)

            def derivative(needs: Needs, result: Any, /, *args: Any) -> Derivative:
                return Derivative(partial(run, needs[:count], args[count:]), args[:count])

            self.derivative(derivative)  # type: ignore[arg-type]
            return backward

        return declare

    def __call__(self, *args: P.args, **_: P.kwargs) -> R:
        if is_dynamo_compiling() or intercepted():
            return self._call_traced(*args)  # type: ignore[no-any-return]
        try:
            call = self._calls.get(key := signature(args, backends.forced, is_grad_enabled(), self._scalars))
        except (TypeError, RuntimeError, BufferError):  # Unhashable, or a tensor without strided memory.
            call = key = None
        return (call or self._prepare(key, args))(*args)  # type: ignore[no-any-return]

    def validate(self, *args: Any) -> None:
        if self._check:
            self._check(*args)

    def backend(self, *args: Any) -> str:
        """For valid arguments. Integers and floats of one byte are data, which any backend's kernels take."""
        tensors = [*tensors_in(args)]
        if (
            not tensors
            or any(t.numel() == 0 for t in tensors)
            or (self._accepts and not self._accepts(*args))
        ):
            return "reference"
        dtypes = [*(t.dtype for t in tensors), *(arg for arg in args if isinstance(arg, torch.dtype))]
        wide = tuple(dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1)
        return backend_for(backends.forced, tensors[0].device, wide, self.name)

    def _prepare(self, key: Hashable, args: tuple[Any, ...]) -> Program:
        """Check and plan a layout that has not been seen, so that its next call need do neither."""
        if not self._schema.has_python_options(args):
            return lambda *args: self(*self._schema.with_python_options(args))  # type: ignore[call-arg]
        tensors = [*tensors_in(args)]
        if not all(map(is_plain, tensors)) or needs_pytorch_operators(tensors):
            return self._call_traced
        self.validate(*args)
        call: Program = self.reference
        if self._check and (own := own_operator(self.name, tensors)):
            call = partial(self._schema.call_flat, own)
        elif not self._needs_reference(tensors) and (program := self._program(args)):
            apply = self._apply_grouped if self._schema.groups_tensors else self._apply
            call = partial(apply, program) if self.derive and _is_recorded(tensors) else program
        return call if key is None else remember(self._calls, key, call)

    def _apply_grouped(self, program: Program, *args: Any) -> Any:
        """Autograd sees only the tensors that are arguments themselves."""
        flat: list[Any] = []
        for arg in args:
            flat += arg if isinstance(arg, tuple) else (arg,)
        return self._apply((program, args), *flat)

    def _needs_reference(self, tensors: Sequence[Tensor]) -> bool:
        """Whether autograd must see plain PyTorch, as in a backward that is itself differentiated."""
        has_derivative = self.derive and (unused_outputs.AVAILABLE or not self._watched)
        return self.reference is not None and not has_derivative and _is_recorded(tensors)

    def _program(self, args: Sequence[Any]) -> Program | None:
        """None if only the reference serves these arguments."""
        backend = "" if self._runs_anywhere and self._fake else self.backend(*args)
        if backend == "reference":
            return None
        program: Program = self.function
        if not self._fake:
            program, copied = capture(self.function, args, backend, self._scalars)
            if {*map(id, copied)} & {*map(id, self._written(args))}:
                return None  # The kernel would write to a copy.
        return partial(self._run_in_place, program) if self._mutated else program

    def _written(self, args: Sequence[Any]) -> list[Tensor]:
        flat, written = self._schema.flat(args), list[Tensor]()
        for each in (flat[index] for index in self._mutated):
            written += each if isinstance(each, (list, tuple)) else [] if each is None else [each]
        return written

    def _run_in_place(self, program: Program, *args: Any) -> Any:
        torch.autograd.graph.increment_version(self._written(args))
        return program(*args)

    def _forward(self, ctx: Any, program: Any, *flat: Any) -> Any:
        needs = ctx.needs_input_grad[1:]
        program, args = program if type(program) is tuple else (program, flat)
        if self._eagerly:
            result, derivative = self._eagerly(needs, *args)
        else:
            derivative = self.derive(needs, result := program(*args), *args)
        self._keep(ctx, derivative, flat)
        return result

    def _save_traced(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        args = self._schema.grouped(inputs)
        self._keep(ctx, self.derive(ctx.needs_input_grad, output, *args), inputs)

    def _keep(self, ctx: Any, derivative: Derivative, flat: Sequence[Any]) -> None:
        ctx.pull_back, saved, constants = derivative
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if constants:
            ctx.mark_non_differentiable(*constants)
        if self._watched:
            unused_outputs.watch(ctx, [flat[index] for index in self._watched])

    def _call_traced(self, *given: Any) -> Any:
        args = self._schema.with_python_options(given)
        tensors, flat = [*tensors_in(args)], self._schema.flat(args)
        self.validate(*args)
        if self._check and (own := own_operator(self.name, tensors)):
            return own(*flat)
        if self.reference is not None and needs_pytorch_operators(tensors):
            if self._shards is not None and self._shards.splits_cleanly(args):
                return self._shards.call(self, args)
            return self.reference(*args)
        if self._needs_reference(tensors) or not (self._runs_anywhere or self.backend(*args) != "reference"):
            return self.reference(*args)
        return self._exported(*flat) if is_exporting() else self._call_torch(*flat)

    def _call_torch(self, *args: Any) -> Any:
        if self._teach and not is_dynamo_compiling():
            self._teach()
        return self.traced(*args)

    def _outputs(self, *args: Any) -> Any:
        return self._fake(*args) if self._fake else without_launches(self.function, *args)[0]

    def _run_traced(self, *args: Any) -> Any:
        """The torch operator's implementation, below autograd."""
        try:
            call = self._calls.get(key := signature(args, backends.forced, None, self._scalars))
        except (RuntimeError, BufferError):
            call = key = None
        if call is None:
            self.validate(*args)
            call = self._program(args) or partial(_library.run_reference, self.reference, self._outputs)
            if key is not None:
                remember(self._calls, key, call)
        return call(*args)


def _backward(ctx: Any, *grads: Tensor | None, skipped: int = 1) -> tuple[Tensor | None, ...]:
    """`skipped` counts the autograd function's arguments before the operator's."""
    unused = 0
    for grad in grads:
        if grad is None:
            unused += 1
        elif grad.layout is not strided:
            grads = dense(grads)
    gradients = ctx.pull_back(*grads, *ctx.saved_tensors) if unused < len(grads) else ()
    if unused and hasattr(ctx, "watched"):
        unused_outputs.pass_over_unused(ctx, gradients, ctx.needs_input_grad[skipped:])
    padding = len(ctx.needs_input_grad) - skipped - len(gradients)
    return (None,) * skipped + (*gradients,) + (None,) * padding


def _is_recorded(tensors: Sequence[Tensor]) -> bool:
    return is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
