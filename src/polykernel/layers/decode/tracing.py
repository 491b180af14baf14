"""Recording the operators of a step. A small constant is computed once, here."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor

from ..._compat.modes import TorchDispatchMode, arguments_by_name, written_by
from ..._compat.subclasses import without_subclass_hooks
from ...ops._plans import mapped, tensors_in
from ...recognize.formulas import Refusal
from ..lazy import Lazy
from ..stack.purity import require_capturable
from .program import Memory, Node, Operand, Program, leaves

_CHANGES_MEMORY = ("set_", "resize_", "resize_as_", "_lazy_clone")
_MOST_CONSTANT_BYTES = 2**18  # DoRA, for one, makes a matrix as large as a weight in each layer.


def trace(
    step: Callable[[], Sequence[Tensor]],
    inputs: Mapping[object, Tensor],
    resizable: Collection[object] = (),
    writable: Collection[object] = (),
) -> Program:
    """Raises Refusal."""
    tracer = _Tracer(inputs, resizable, writable)
    torch.clear_autocast_cache()  # Its casts would pass for weights, and go stale.
    try:
        with tracer:
            outputs = step()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The model's own step has just worked, and goes on doing so.
        message = str(error).partition("\n")[0][:100]
        raise Refusal(f"its step on a static cache raised {type(error).__name__}: {message}") from None
    finally:
        torch.clear_autocast_cache()
    return Program(tracer.nodes, [*map(tracer.operand, outputs)])


class _Tracer(TorchDispatchMode):  # type: ignore[misc]
    def __init__(
        self, inputs: Mapping[object, Tensor], resizable: Collection[object], writable: Collection[object]
    ) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        # By storage. Together, a step's temporaries may be larger than its weights.
        self._memories = WeakKeyDictionary[Any, Memory]()
        self._read: set[Memory] = set()
        self._device, self._writable = next(iter(inputs.values())).device, writable
        for name, x in inputs.items():
            memory = self._assign(x, Memory(name, name in resizable))
            memory.whole = self.operand(x)

    def operand(self, x: Tensor) -> Operand:
        if x.layout is not torch.strided or x.is_conj() or x.is_neg():
            raise Refusal("its step has a sparse or conjugate tensor")
        storage = x.untyped_storage()
        memory = self._memories.get(storage) or self._assign(x, Memory(weight=ref(storage)))
        return Operand(memory, x.dtype, int(x.storage_offset()), (*x.shape,), x.stride())

    def _assign(self, x: Tensor, memory: Memory) -> Memory:
        self._memories[x.untyped_storage()] = memory
        return memory

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if types and all(issubclass(each, Lazy) for each in types):
            return NotImplemented
        if types:
            raise Refusal(f"its step has a {types[0].__name__}")
        with without_subclass_hooks():
            return self._record(func, args, kwargs or {})

    def _record(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name, tensors = func.overloadpacket.__name__, [*tensors_in((*args, *kwargs.values()))]
        if name == "lift_fresh":  # As `torch.tensor` makes it.
            self._assign(args[0], Memory(constant=args[0].untyped_storage()))
        if name in _CHANGES_MEMORY:
            raise Refusal(f"its step calls {name}")
        draws = arguments_by_name(func, args, kwargs).get("dropout_p") if "attention" in name else True
        if torch.Tag.nondeterministic_seeded in func.tags and draws:
            raise Refusal("its step draws random numbers, as dropout does")
        memories = [self.operand(each).memory for each in tensors]
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        is_constant = all(each.constant is not None for each in memories) and "empty" not in name
        written = [self._before_write(x, name, is_constant) for x in written_by(func, args, kwargs)]
        if not is_constant:
            require_capturable(func, tensors)
            self._require_device(name, tensors, memories, kwargs)
        given = (
            mapped(self.operand, Tensor, args),
            {key: mapped(self.operand, Tensor, x) for key, x in kwargs.items()},
        )
        result = func(*args, **kwargs)
        if is_constant and not written and self._is_made_anew([*tensors_in([result])], tensors):
            require_capturable(func, tensors)
            is_constant = False
        results = [self._result(each, is_constant) for each in leaves(result)]
        if not is_constant and (written or any(results)):
            self.nodes.append(Node(func, *given, results, written))
            self._read.update(memories[name == "copy_" :])
        return result

    def _is_made_anew(self, results: list[Tensor], operands: list[Tensor]) -> bool:
        is_large = any(x.untyped_storage().nbytes() > _MOST_CONSTANT_BYTES for x in results)
        return is_large and all(x.device == self._device for x in (*results, *operands))

    def _result(self, x: object, is_constant: bool) -> Operand | None:
        if not isinstance(x, Tensor) or (storage := x.untyped_storage()) in self._memories:
            return None
        self._assign(x, Memory(constant=storage if is_constant else None))
        return self.operand(x)

    def _before_write(self, x: Tensor, name: str, stays_constant: bool) -> Memory:
        memory = self.operand(x).memory
        if (storage := memory.constant) is not None:  # Earlier operators keep the old values.
            memory.constant = storage.clone()
            fresh = self._assign(x, Memory(constant=storage if stays_constant else None))
            if not stays_constant:
                old, new = (
                    Operand(each, torch.uint8, 0, (storage.nbytes(),), (1,)) for each in (memory, fresh)
                )
                self.nodes.append(Node(torch.clone, (old,), {}, [new]))
            return fresh
        # A step runs more than once for one token, so it may only overwrite what it has not read.
        is_state = memory.weight is not None and (name != "copy_" or memory in self._read)
        if is_state or (memory.input is not None and memory.input not in self._writable):
            raise Refusal(f"{name} changes an input or a buffer")
        return memory

    def _require_device(
        self, name: str, tensors: list[Tensor], memories: list[Memory], kwargs: dict[str, Any]
    ) -> None:
        """A constant number may be on the host."""
        pairs = zip(tensors, memories, strict=True)
        is_elsewhere = any(
            x.device != self._device and (x.dim() or each.constant is None) for x, each in pairs
        )
        if is_elsewhere or kwargs.get("device") not in (None, self._device, torch.device(self._device.type)):
            raise Refusal(f"{name} has a tensor on another device")
