"""Runs test code in a new interpreter, for all that a process decides only once."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path


def start(function, *arguments, env, python=sys.executable):
    """Starts `function(*arguments)`, which must be at the top of a module under tests/."""
    module = Path(inspect.getfile(function))
    folders = [str(module.parent), str(Path(__file__).parent)]
    code = (
        f"import json, sys; sys.path[:0] = {folders!r}; import {module.stem};"
        f"print(json.dumps({module.stem}.{function.__name__}(*{arguments!r})))"
    )
    pipe = subprocess.PIPE
    command = [python, "-c", code]
    return subprocess.Popen(command, env=os.environ | env, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def result(process):
    """What the function returned, through JSON. The process must end cleanly."""
    with process:
        try:
            output, errors = process.communicate(timeout=1200)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


def call(function, *arguments, env):
    return result(start(function, *arguments, env=env))
