"""What a running backward pass was asked for."""

from collections.abc import Callable, Sequence
from typing import Any

from . import private

_will_execute: Any = private("torch._C:_will_engine_execute_node", None)
_reaches_all_leaves: Callable[[], bool] = private(
    "torch.autograd:Variable._execution_engine.is_checkpoint_valid", lambda: False
)
_current_task: Any = private("torch._C:_current_graph_task_id", None)
# Whether this backward may be repeated. If that cannot be told, it may.
keeps_graph: Callable[[], bool] = private(
    "torch._C._autograd:_get_current_graph_task_keep_graph", lambda: True
)

# The engine answers for a leaf that `autograd.grad` was asked for by raising, which takes 17 us. So after
# this many, and none that is unwanted, the rest are taken to be wanted too, which at worst wastes a GEMM.
_ENOUGH_LEAVES = 8
_wanted_leaves: dict[int, int] = {}  # Of the latest backward.


def wanted_gradients(ctx: Any) -> Sequence[bool]:
    """`needs_input_grad`, less those that `autograd.grad` or `backward(inputs=...)` did not ask for."""
    needs: Sequence[bool] = ctx.needs_input_grad
    if _will_execute is None or _current_task is None or _reaches_all_leaves():
        return needs
    if _wanted_leaves.get(task := _current_task(), 0) >= _ENOUGH_LEAVES:
        return needs
    nodes = (node for node, _ in ctx.next_functions if node is not None)
    return [need and _will_run(next(nodes), task) for need in needs]


def _will_run(node: Any, task: int) -> bool:
    count = _wanted_leaves.pop(task, 0)
    _wanted_leaves.clear()
    try:
        will_run = bool(_will_execute(node))
    except RuntimeError:
        will_run, count = True, count + 1
    _wanted_leaves[task] = count if will_run else -(2**31)  # Only some are wanted.
    return will_run
