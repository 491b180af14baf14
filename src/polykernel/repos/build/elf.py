"""The symbols that a library leaves to the dynamic loader.

kernel-abi-check reads only the static symbol table. Stripping removes that, and some linkers leave the
versions out of it, so the checker is given a table made from the dynamic one.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .errors import BuildFailed

MAGIC = b"\x7fELF\x02\x01"  # Of 64 bits, and little-endian.
SECTION, SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
HEADER_BYTES = 64
SYMTAB, STRTAB, DYNSYM, VERNEED, VERSYM = 2, 3, 11, 0x6FFFFFFE, 0x6FFFFFFF


class _Section(NamedTuple):
    kind: int
    data: memoryview
    link: int
    info: int


def imports_as_object(library: Path) -> bytes:
    """A file for the same machine, with only a static symbol table: each import, as name@version."""
    binary = library.read_bytes()
    if not binary.startswith(MAGIC):
        return binary
    sections = _sections(binary)
    if all(section.kind != DYNSYM for section in sections):
        raise BuildFailed(f"the ABI of {library.name} cannot be checked, as it has no section headers")
    symbols, names = bytes(SYMBOL.size), b"\0"
    for name, info in _imports(sections):
        symbols += SYMBOL.pack(len(names), info, 0, 0, 0, 0)
        names += name + b"\0"
    start = HEADER_BYTES + 3 * SECTION.size
    parts = (
        binary[:32] + struct.pack("<QQI6H", 0, HEADER_BYTES, 0, HEADER_BYTES, 0, 0, SECTION.size, 3, 2),
        bytes(SECTION.size),
        SECTION.pack(0, SYMTAB, 0, 0, start, len(symbols), 2, 1, 8, SYMBOL.size),
        SECTION.pack(0, STRTAB, 0, 0, start + len(symbols), len(names), 0, 0, 1, 0),
    )
    return b"".join((*parts, symbols, names))


def _sections(binary: bytes) -> list[_Section]:
    start, count = struct.unpack_from("<40xQ12xH", binary)
    headers = SECTION.iter_unpack(binary[start : start + count * SECTION.size])
    return [
        _Section(kind, memoryview(binary)[offset : offset + size], link, info)
        for _, kind, _, _, offset, size, link, info, _, _ in headers
    ]


def _imports(sections: list[_Section]) -> Iterator[tuple[bytes, int]]:
    """Each undefined symbol's name, and its byte for type and binding."""
    by_kind = {section.kind: section for section in sections}
    strings = bytes(sections[by_kind[DYNSYM].link].data)
    versions = dict(_needed_versions(by_kind[VERNEED])) if VERNEED in by_kind else {}
    for index, (name, info, _, home, _, _) in enumerate(SYMBOL.iter_unpack(by_kind[DYNSYM].data)):
        if name and not home:
            number = struct.unpack_from("<H", by_kind[VERSYM].data, 2 * index)[0] if versions else 0
            places = filter(None, (name, versions.get(number & 0x7FFF)))
            yield b"@".join(strings[place : strings.index(0, place)] for place in places), info


def _needed_versions(section: _Section) -> Iterator[tuple[int, int]]:
    """Each version's number, and where its name is among the strings."""
    library = 0
    for _ in range(section.info):
        count, first, next_library = struct.unpack_from("<2xH4xII", section.data, library)
        entry = library + first
        for _ in range(count):
            number, name, next_entry = struct.unpack_from("<6xHII", section.data, entry)
            yield number, name
            entry += next_entry
        library += next_library
