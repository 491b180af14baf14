"""A fault of ptxas 12.8: it can build a wgmma descriptor from a uniform register that nothing has written."""

import re

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_DESTINATION = re.compile(r"\s*(?:U?P\w+, )?UR(\d+)\b")
_WRITERS = "U", "S2UR", "CS2UR", "R2UR", "VOTEU", "REDUX", "SYNCS"


def unwritten_registers(sass: str) -> list[str]:
    """Those that uniform arithmetic reads. A stale value in a register that has another use goes unseen."""
    written, read = set[int](), set[int]()
    for name, operands in _INSTRUCTION.findall(sass):
        if name.startswith(_WRITERS) and "SETP" not in name and (found := _DESTINATION.match(operands)):
            is_pair = ".64" in name or "WIDE" in name or name.startswith("CS2UR")
            written.update(range(int(found[1]), int(found[1]) + 1 + is_pair))
            operands = operands[found.end() :]
        if name.startswith("U"):
            read.update(map(int, re.findall(r"\bUR(\d+)", operands)))
    return [f"UR{number}" for number in sorted(read - written)]
