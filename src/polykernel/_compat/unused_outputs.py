"""What lies behind an output that did not reach the loss.

Autograd visits all inputs of a node with several outputs. In the model's own code each output has a node of
its own, and so an unused one's hooks are never called and its parameters' gradients stay None.
Where this is not `AVAILABLE`, such nodes must not be made.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.function import BackwardCFunction
from torch.compiler import is_compiling

from . import probe

_VISITED = "polykernel.visited_in"
_ON_TENSORS = "_backward_hooks", "_post_accumulate_grad_hooks", "_base", "_fix_weakref"

AVAILABLE = probe(
    "torch:Tensor._backward_hooks",
    lambda: (
        [getattr(Tensor, name) for name in _ON_TENSORS],
        Variable._execution_engine.queue_callback,
        torch._C._current_graph_task_id,
    ),
)


def has_gradient_hooks(parameters: Iterable[Tensor | None]) -> bool:
    """Where they cannot be listed, one is assumed."""
    for each in parameters if AVAILABLE else ():
        if each is not None and (each._backward_hooks or each._post_accumulate_grad_hooks):
            return True
    return not AVAILABLE


def watch(ctx: Any, inputs: Sequence[Tensor | None]) -> None:
    """Note these inputs and what they are views of. Only a leaf's hooks can be reached from the graph."""
    ctx.watched = watched = []
    for x in inputs:
        if x is not None and not x.is_leaf:
            watched.append((x._backward_hooks, ref(x)))
            if (base := x._base) is not None:
                watched.append((base._backward_hooks, ref(base)))


def pass_over_unused(ctx: Any, gradients: Sequence[Tensor | None], needs: Sequence[bool]) -> None:
    """For this backward, keep the hooks behind any input that gets no gradient from being called with None.

    `needs` are those of the node's leading tensor arguments, and `gradients` what it returns for them.
    """
    needed = [each for each, need in zip_longest(gradients, needs) if need]
    if all(each is not None for each in needed) or not AVAILABLE or is_compiling():
        return
    edges = [node for node, _ in ctx.next_functions if node is not None]
    undo: list[Callable[[], object]] = []
    for node in _behind(node for node, each in zip(edges, needed, strict=True) if each is None):
        if isinstance(node, BackwardCFunction):  # It would make zeros of None, and hand them on.
            undo.append(node.register_hook(_none_for_none).remove)
        elif (leaf := getattr(node, "variable", None)) is not None:
            undo += _guard(leaf._backward_hooks, _skips_none)
            undo += _guard(leaf._post_accumulate_grad_hooks, partial(_skips_after_none, node, undo))
    for hooks, reference in getattr(ctx, "watched", ()):
        if (tensor := reference()) is not None:
            tensor._fix_weakref()
            hooks = tensor._backward_hooks
        undo += _guard(hooks, _skips_none)
    if undo:  # If backward fails, the guards stay, and change nothing for a real gradient.
        Variable._execution_engine.queue_callback(partial(_run_all, undo))


def _run_all(steps: Sequence[Callable[[], object]]) -> None:
    for step in steps:
        step()


def _behind(nodes: Iterable[Any]) -> Iterator[Any]:
    """Each node once in a backward, however many layers have an unused output."""
    task, waiting = torch._C._current_graph_task_id(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node is not None and node.metadata.get(_VISITED) != task:
            node.metadata[_VISITED] = task
            waiting += (following for following, _ in node.next_functions)
            yield node


def _guard(hooks: dict[int, Any] | None, guarded: Callable[[Any], Any]) -> list[Callable[[], object]]:
    """Gives the steps that undo it."""
    undo: list[Callable[[], object]] = []
    for key, hook in list((hooks or {}).items()):
        # `register_multi_grad_hook` counts its calls, and takes None for an unused tensor. Ours are guards.
        if hooks is not None and getattr(hook, "__module__", None) not in ("torch.autograd.graph", __name__):
            hooks[key] = guarded(hook)
            undo.append(partial(_put_back, hooks, key, hook))
    return undo


def _put_back(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:
        hooks[key] = hook


def _skips_none(hook: Callable[[Tensor], Any]) -> Callable[[Tensor | None], Any]:
    return lambda grad: None if grad is None else hook(grad)


def _skips_after_none(node: Any, undo: list[Any], hook: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    """For a hook that follows the accumulation, and so is given the leaf."""
    missed: list[bool] = []
    undo.append(node.register_prehook(lambda grads: missed.append(grads[0] is None)).remove)
    return lambda leaf: None if missed and missed.pop() else hook(leaf)


def _none_for_none(results: Sequence[Any], grads: Sequence[Any]) -> tuple[None, ...] | None:
    return (None,) * len(results) if all(grad is None for grad in grads) else None
