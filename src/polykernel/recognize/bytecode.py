"""The names that a function's bytecode uses."""

import dis
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FunctionType

import torch

from .formulas import Refusal

_WRITES = {"STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}
_ATTRIBUTES = {"LOAD_ATTR", "LOAD_METHOD"}
_VARIABLES = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_DEREF"}
_REFLECTION = {"getattr", "hasattr", "attrgetter", "methodcaller"}
# As Python 3.11 and later show them, and as 3.10 does.
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "**": "pow"}
_OPERATORS |= {"ADD": "add", "SUBTRACT": "sub", "MULTIPLY": "mul", "TRUE_DIVIDE": "truediv", "POWER": "pow"}
_DTYPES = {"dtype", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))}


@dataclass(frozen=True)
class Names:
    """Of a function and its inner functions."""

    outer: tuple[tuple[str, ...], ...]  # Such as ("torch", "rsqrt"), from a global or a closure.
    of_class: tuple[tuple[str, ...], ...]  # The attributes after the first argument's `__class__`.
    attributes: tuple[str, ...]  # Of anything else.
    strings: tuple[str, ...]  # The constants that getattr may be given.
    operators: tuple[str, ...]  # Such as "__mul__".
    imports: tuple[str, ...]
    mentioned: frozenset[str]


@lru_cache(maxsize=512)
def names_in(code: CodeType) -> Names:
    """Refuses code that assigns to outer names, or that tests what the samples cannot stand in for."""
    outer, of_class, attributes, operators, imports = [], [], [], [], []
    for part in code_objects(code):
        instructions = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        taken = 0
        for index, instruction in enumerate(instructions):
            opname, name = instruction.opname, instruction.argval
            is_free = opname.endswith("_DEREF") and name in code.co_freevars
            if opname in _WRITES or (is_free and opname != "LOAD_DEREF"):
                raise Refusal(f"it assigns to the outer name {name}")
            if opname == "IS_OP" and not _compares_singleton(instructions[:index]):
                raise Refusal("it tests the identity of objects, which may differ from call to call")
            if name == "finfo" and _is_called_bare(instructions[index + 1 :]):
                raise Refusal("it uses the default dtype, which may differ from call to call")
            chain = _attributes_from(instructions, index + 1)
            if opname == "LOAD_GLOBAL" or is_free:
                outer.append((name, *chain))
                taken = index + len(chain)
            elif chain[:1] == ("__class__",) and _loads_first_argument(instruction, code):
                of_class.append(chain[1:])
                taken = index + len(chain)
            elif opname in _ATTRIBUTES | {"LOAD_SUPER_ATTR"} and index > taken:
                attributes.append(name)
            elif opname == "IMPORT_NAME":
                imports.append(name)
            elif opname.startswith(("BINARY_", "INPLACE_")):
                symbol = instruction.argrepr.rstrip("=") or opname.partition("_")[2]
                operators += [f"__{_OPERATORS[symbol]}__"] if symbol in _OPERATORS else []
    mentioned = frozenset(name for part in code_objects(code) for name in part.co_names)
    constants = (each for part in code_objects(code) for each in part.co_consts if mentioned & _REFLECTION)
    strings = [each for each in constants if isinstance(each, str) and each.isidentifier()]
    groups = (outer, of_class, attributes, strings, operators, imports)
    return Names(*(tuple(dict.fromkeys(group)) for group in groups), mentioned)  # type: ignore[arg-type, call-arg]


def returned_global(function: object) -> str | None:
    """`NAME`, if all of the function is `return NAME`."""
    if not isinstance(function, FunctionType):
        return None
    steps = [each for each in dis.get_instructions(function) if each.opname not in ("RESUME", "NOP")]
    return steps[0].argval if [each.opname for each in steps] == ["LOAD_GLOBAL", "RETURN_VALUE"] else None


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def _attributes_from(instructions: Sequence[dis.Instruction], start: int) -> tuple[str, ...]:
    # A jump may bring another object, as in `(F if fused else torch).silu`.
    loads = takewhile(lambda i: i.opname in _ATTRIBUTES and not i.is_jump_target, instructions[start:])
    return tuple(each.argval for each in loads)


def _loads_first_argument(instruction: dis.Instruction, code: CodeType) -> bool:
    name = instruction.argval[-1:] if isinstance(instruction.argval, tuple) else (instruction.argval,)
    is_local = "LOAD_FAST" in instruction.opname or instruction.opname == "LOAD_DEREF"
    return is_local and name == code.co_varnames[:1]


def _is_called_bare(following: Sequence[dis.Instruction]) -> bool:
    call = next(each for each in following if each.opname not in ("PUSH_NULL", "PRECALL"))
    return call.opname.startswith("CALL") and call.arg == 0


def _compares_singleton(before: Sequence[dis.Instruction]) -> bool:
    """Whether the right operand is one, or the right is a variable and the left a dtype."""
    left, right = before[-2:]
    is_variable = right.opname in _VARIABLES and not right.is_jump_target
    return _is_singleton(right) or (is_variable and left.opname == "LOAD_ATTR" and _is_singleton(left))


def _is_singleton(instruction: dis.Instruction) -> bool:
    if instruction.opname == "LOAD_CONST":
        return instruction.argval is None or isinstance(instruction.argval, bool)
    return instruction.opname == "LOAD_ATTR" and instruction.argval in _DTYPES
