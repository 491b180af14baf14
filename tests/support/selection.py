"""`--changed-since COMMIT` leaves out the slow tests that nothing since that commit can have broken."""

from fnmatch import fnmatchcase
from posixpath import dirname

from affected import affected, changed_paths, family_of

FAMILIES = ("activation", "attention", "clamped", "loss", "moe", "mx", "norm", "rope")
# The first pattern that matches a test gives the part that it depends on. With None, or no match, it runs.
NEEDS = {
    **dict.fromkeys(["authoring/test_export.py", "authoring/test_tutorial.py", "repos/test_install.py"]),
    **dict.fromkeys(["compat/test_operators.py", "cli/test_platform_commands.py::*plan"]),
    **dict.fromkeys(["authoring/", "repos/"], "kernels"),
    **dict.fromkeys(["architectures/", "cli/", "compat/", "hardware/", "measure/", "recognize/"], "core"),
    **{f"layers/test_{name}.py": "core" for name in ("copies", "mapping", "published", "spellings")},
    "cpu/test_instruction_sets.py::test_no_function": "neon",
    **{f"{folder}/test_{name}": name for folder in ("ops", "cpu") for name in FAMILIES},
    **dict.fromkeys(["ops/test_linear_loss", "layers/test_fused_loss", "layers/test_logits"], "loss"),
    **dict.fromkeys(["layers/test_experts", "layers/test_mxfp4"], "moe"),
    "ops/test_optim": "adamw",
}


def pytest_addoption(parser):
    parser.addoption("--changed-since", metavar="COMMIT", help=__doc__)


def is_needed(test, parameters, changed, parts):
    path = test.partition("::")[0]
    helpers = (each for each in changed if dirname(each) == dirname(path) and "/test_" not in each)
    if path in changed or any(helpers):
        return True
    if parameters.get("instruction_set") == "neon" and "neon" not in parts:
        return False
    need = next((part for pattern, part in NEEDS.items() if fnmatchcase(test, f"tests/{pattern}*")), None)
    if test.startswith("tests/ops/") and hasattr(entry := parameters.get("entry"), "function"):
        need = family_of(entry)
    return need is None or need in parts or ("catalogue" in parts and need not in ("kernels", "neon"))


def pytest_collection_modifyitems(config, items):
    if not (base := config.getoption("changed_since")):
        return
    changed, kept, dropped = changed_paths(base), [], []
    parts = affected(changed)
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        needed = is_needed(item.nodeid, parameters, changed, parts)
        (kept if needed else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
