"""Which of the slow checks a change can break. Prints shell variables for `.ci/run`.

The change is all that differs between a base commit and the working tree. The base is assumed to have passed,
with the packages that are installed now. It is `$CI_BASE`, or else where HEAD forked from `origin/HEAD`.
If nothing differs from that, as in a clone made after a push, the push may have held any number of commits,
and everything runs. So does everything for a path that `RULES` does not know.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).parents[1]
OPS = "src/polykernel/ops"
# "catalogue" is the tests that loop over it, for the operators that did not change too. "core" is those of
# recognition, the tools and the bookkeeping, whose subject is no operator. They follow its reference alone.
SUITES = {"intel", "kernels", "neon", "catalogue", "core"}
INTEL_RUNS = ("accuracy", "activation", "extremes", "promises", "properties", "tracing")
INTEL_FAMILIES = {"activation"}

# The first pattern that matches a path gives the suites that it can break. A star matches slashes too.
RULES = {
    "examples/kernels/*": {"intel", "kernels"},
    "examples/precompiled/*": {"intel"},
    "src/polykernel/repos/*": {"intel", "kernels", "core"},
    "src/polykernel/layers/*": {"intel", "kernels", "catalogue", "core"},
    "src/polykernel/recognize/*": {"intel", "kernels", "catalogue", "core"},
    "tests/authoring/*": {"kernels"},
    "tests/repos/*": {"kernels"},
    "tests/cpu/*": {"neon"},
    "tests/intel/*": {"intel"},
    **{f"tests/ops/test_{name}.py": {"intel"} for name in INTEL_RUNS},
    "docs/models.md": {"core"},
    **{pattern: set() for pattern in ("tests/*/test_*.py", "benchmarks/*", "docs/*", "examples/*", "*.md")},
}


def git(root: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=root, text=True, stderr=subprocess.DEVNULL)


def find_base(root: Path = ROOT) -> str | None:
    try:
        if named := os.environ.get("CI_BASE"):
            return git(root, "rev-parse", "--verify", "--end-of-options", f"{named}^{{commit}}").strip()
        fork = git(root, "merge-base", "HEAD", "origin/HEAD").strip()
        return fork if git(root, "diff", "--name-only", fork, "--") else None
    except subprocess.CalledProcessError:
        return None


def changed_paths(base: str, root: Path = ROOT) -> list[str]:
    tracked = git(root, "diff", "--name-only", "--no-renames", "-z", base, "--")
    return (tracked + git(root, "ls-files", "--others", "--exclude-standard", "-z")).split("\0")[:-1]


def family_of(entry) -> str:
    return entry.function.__module__.split(".")[2]


def affected(paths: Iterable[str], root: Path = ROOT) -> set[str]:
    """The suites, and the families of operators, that a change of `paths` can break."""
    families = {path.parent.name for path in (root / OPS).glob("*/samples.py")}
    found = set()
    for path in paths:
        folder, _, name = path.removeprefix(f"{OPS}/").partition("/")
        if path.startswith(OPS) and folder in families:
            found |= with_dependents({folder}, root / OPS)
            if name.endswith(".sycl"):
                found.add("intel")
            elif not fnmatchcase(name, "triton*.py"):
                found |= {"neon", "core"} if name == "reference.py" else {"neon"}
        else:
            matches = (suites for pattern, suites in RULES.items() if fnmatchcase(path, pattern))
            found |= next(matches, SUITES | families)
    return found | {"intel"} if found & INTEL_FAMILIES else found


def with_dependents(folders: set[str], ops: Path) -> set[str]:
    """And the folders whose sources import or include them. A function from the package may be anyone's."""
    others = "|".join(path.name for path in ops.glob("*/") if path.name not in folders)
    named = rf"(\.\.|ops[./])({'|'.join(folders)})\b"
    uses = re.compile(rf"{named}|from \.\. import (?!(_\w+|{others})$)|import .*\bops\b", re.MULTILINE)
    sources = (path for path in ops.glob("*/**/*") if path.suffix in (".py", ".cpp", ".h", ".sycl"))
    users = {path.relative_to(ops).parts[0] for path in sources if uses.search(path.read_text("utf-8"))}
    return folders if users <= folders else with_dependents(folders | users, ops)


def main() -> None:
    from polykernel.ops.catalogue import CATALOGUE

    base = find_base()
    parts = affected(changed_paths(base)) if base else SUITES | set(map(family_of, CATALOGUE.values()))
    operators = [name for name, entry in CATALOGUE.items() if family_of(entry) in parts]
    variables = {"base": [base or ""], "suites": sorted(parts & SUITES), "operators": operators}
    for name, words in variables.items():
        print(f"{name}={shlex.quote(' '.join(words))}")


if __name__ == "__main__":
    main()
