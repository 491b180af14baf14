"""Which build variants fit a system, best first, and why the others do not. A pure function."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from .system import System
from .variants import Variant, Version, dotted, parse_variant

_COMPILED_ORDER = ("torch-stable-abi", "torch", "tvm-ffi", "sdk")
_METAL_NEEDS_MACOS = (26, 0)  # The Hub's kernels are compiled as Metal 4.


@dataclass(frozen=True)
class UnknownVariant:
    """A folder whose name is in neither grammar."""

    variant_str: str

    def __str__(self) -> str:
        return self.variant_str if self.variant_str.isprintable() else repr(self.variant_str)


@dataclass(frozen=True)
class VariantAccepted:
    """A build variant that this system can load."""

    variant: Variant


@dataclass(frozen=True)
class VariantRejected:
    """A build variant that this system cannot load, with the reason."""

    variant: Variant | UnknownVariant
    reason: str


Decision = VariantAccepted | VariantRejected


def decide(names: Iterable[str], system: System) -> list[Decision]:
    """One decision for each name: those that fit in order of preference, then the others by name."""
    fitting: list[Variant] = []
    rejected: list[Decision] = []
    for name in sorted(names):
        try:
            variant = parse_variant(name)
        except ValueError:
            rejected.append(VariantRejected(UnknownVariant(name), "not the name of a build variant"))
            continue
        if reason := next(_misfits(variant, system), None):
            rejected.append(VariantRejected(variant, reason))
        else:
            fitting.append(variant)
    return [*map(VariantAccepted, sorted(fitting, key=_preference)), *rejected]


def nothing_fits(source: object, system: System, rejected: Iterable[VariantRejected]) -> FileNotFoundError:
    reasons = "".join(f"\n  {each.variant}: {each.reason}" for each in rejected) or " it has none"
    return FileNotFoundError(f"no build variant of {source} fits this system ({system}):{reasons}")


def _misfits(variant: Variant, system: System) -> Iterator[str]:
    if variant.framework == "mlx":
        yield "built for MLX, not for torch"
    # `kernels` 0.16 knows Ascend's source-only variant as torch-npu, and later releases as torch-cann.
    backend = "cann" if str(variant) == "torch-npu" else variant.backend
    if backend not in (system.backend, "universal", None):
        yield _differs(backend, system.backend)
    if not variant.compiled:
        return
    if (variant.machine, variant.os) != (system.machine, system.os):
        yield _differs(f"{variant.machine} {variant.os}", f"{system.machine} {system.os}")
    yield from _framework_misfits(variant, system)
    yield from _backend_misfits(variant, system)
    if variant.python > system.python:
        yield _lacks("Python", f"{dotted(variant.python)} or newer", system.python)
    if system.free_threaded and variant.python_abi == "abi3":
        yield "built for a Python with the GIL, this system's is free-threaded"


def _framework_misfits(variant: Variant, system: System) -> Iterator[str]:
    if variant.version is None:
        return
    wanted = dotted(variant.version)
    if variant.framework == "torch" and variant.version != system.torch:
        yield _lacks("torch", wanted, system.torch)
    if variant.framework == "torch-stable-abi" and variant.version > system.torch:
        yield _lacks("torch", f"{wanted} or newer", system.torch)
    if variant.framework == "tvm-ffi" and variant.version != system.tvm_ffi:
        yield _lacks("tvm-ffi", wanted, system.tvm_ffi)
    if variant.cxx11 not in (None, system.cxx11):
        yield f"built for the {'cxx11' if variant.cxx11 else 'cxx98'} ABI, which this torch does not use"


def _backend_misfits(variant: Variant, system: System) -> Iterator[str]:
    wanted, present = variant.backend_version, system.backend_version
    if variant.backend == "metal" and (system.macos or (0, 0)) < _METAL_NEEDS_MACOS:
        yield _lacks("macOS", f"{dotted(_METAL_NEEDS_MACOS)} or newer", system.macos)
    if wanted is None or wanted == present:
        return
    if present is None:
        yield f"compiled for {system.backend} {dotted(wanted)}, which this torch was not built for"
    elif system.backend not in ("cuda", "rocm"):
        yield _lacks(system.backend, dotted(wanted), present)
    elif wanted[0] != present[0] or wanted > present:
        yield _lacks(system.backend, f"{dotted(wanted)} or a newer {wanted[0]}.x", present)


def _differs(wanted: str | None, present: str) -> str:
    return f"built for {wanted}, this system is {present}"


def _lacks(what: str, wanted: str, present: Version | None) -> str:
    return f"built for {what} {wanted}, this system has {dotted(present) if present else 'none'}"


def _preference(variant: Variant) -> tuple[object, ...]:
    if not variant.compiled:
        return True, variant.framework == "sdk", variant.backend in ("universal", None)
    return (
        False,
        _COMPILED_ORDER.index(variant.framework),
        _newest_first(variant.version),
        variant.cxx11 is not None,
        variant.backend is None,
        _newest_first(variant.backend_version),
        variant.python_abi,
        _newest_first(variant.python),
    )


def _newest_first(version: Version | None) -> Version:
    return (-version[0], -version[1]) if version else (0, 0)
