"""What must hold of the layers when their call is traced, and still when the next call captures them."""

import sys
from collections.abc import Sequence

from torch import Tensor, nn

from ..._compat.modes import has_function_modes, intercepted
from ..._compat.modules import hooks_of, is_compiled, is_watched
from ..._compat.parallel import FSDP_MANAGED
from ...ops._context import may_wait
from ...recognize.formulas import Refusal
from ..padding.copies import has_users_code
from . import cuda
from .capture import Buffers, Slot
from .purity import Trace
from .snapshot import Names, process_settings


class Traced:
    """The next call captures it, since until then its activations would be in memory beside the graphs'."""

    def __init__(self, slots: list[Slot], buffers: Buffers, trace: Trace) -> None:
        self.slots, self.buffers, self._functions = slots, buffers, trace.functions
        self.misses = 0  # Calls in which it has not held.
        self._names, self._settings = self.names(), process_settings(slots[0].form.device)

    def names(self) -> Names:
        return Names(self._functions, (each for slot in self.slots for each in slot.layer.modules()))

    def holds(self) -> bool:
        """Whether the layers would run the Python that was traced, and a capture may begin."""
        x = self.slots[0].inputs[0]
        if not may_have_graphs(x) or intercepted() or has_function_modes() or sys.getprofile():
            return False
        is_same = self._settings == process_settings(x.device) and self._names.hold()
        return is_same and all(slot.state.holds(slot.layer) for slot in self.slots)


def may_have_graphs(x: Tensor) -> bool:
    return cuda.has_graphs(x.device) and may_wait(x) and not is_watched(nn.Module)


def check_layer(layer: nn.Module, earlier: Sequence[Slot]) -> None:
    modules = [*layer.modules()]
    if any(map(has_users_code, modules)):
        raise Refusal("a layer has a forward that is not a library's")
    if any(map(hooks_of, modules[1:])) or any(map(is_compiled, modules)):
        raise Refusal("a part of a layer has a hook, or is compiled")
    is_sharded = any(vars(module).get(FSDP_MANAGED) for module in modules)
    if is_sharded or any(type(each) is not nn.Parameter for each in layer.parameters() if each.requires_grad):
        raise Refusal("its weights are sharded, or of a subclass")
    if any(slot.layer is layer for slot in earlier):
        raise Refusal("a layer is called more than once")
