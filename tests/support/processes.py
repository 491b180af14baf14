"""Running code in new processes, which are forked from one that has imported torch, to save that time."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path


class ProcessFailed(Exception):
    """Holds the traceback."""


class Forker:
    def __init__(self):
        self._server = subprocess.Popen(
            [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r}, run_name='__main__')"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, code, *, first_on_path=(), **values):
        """Run `code` with this process's environment and `values` as globals. Returns its `result`.

        Both travel as JSON, and so paths as strings.
        """
        return self.run_together(1, code, first_on_path=first_on_path, **values)[0]

    def run_together(self, count, code, *, first_on_path=(), **values):
        job = {"code": code, "values": values, "path": first_on_path, "environment": dict(os.environ)}
        print(json.dumps([count, job], default=os.fspath), file=self._server.stdin, flush=True)
        outcomes = json.loads(self._server.stdout.readline())
        for outcome in outcomes:
            if "error" in outcome:
                raise ProcessFailed(outcome["error"])
        return [outcome["result"] for outcome in outcomes]

    def close(self):
        self._server.communicate()


class Judge:
    """One release of Hugging Face's `kernels`, which only the processes that it starts can import."""

    def __init__(self, name: str, folder: Path, forker: Forker):
        self.name, self.folder, self._forker = name, folder, forker

    def run(self, code, **values):
        """As `Forker.run`."""
        return self._forker.run(code, first_on_path=[self.folder], **values)


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import torch  # noqa: F401

    for line in sys.stdin:
        count, job = json.loads(line)
        children = [_start(job) for _ in range(count)]
        print(json.dumps([_finish(*child) for child in children]), file=replies, flush=True)


def _start(job):
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        return child, reading
    os.environ.clear()
    os.environ.update(job["environment"])
    sys.path[:0] = job["path"]
    scope = {"__name__": "__main__", **job["values"]}
    try:
        exec(job["code"], scope)
        outcome = json.dumps({"result": scope.get("result")}, default=os.fspath)
    except BaseException:
        outcome = json.dumps({"error": traceback.format_exc()})
    with os.fdopen(writing, "w") as pipe:
        pipe.write(outcome)
    return os._exit(0)


def _finish(child, reading):
    with os.fdopen(reading) as pipe:
        outcome = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return json.loads(outcome) if outcome else {"error": f"the process ended with status {status}"}


if __name__ == "__main__":
    _serve()
