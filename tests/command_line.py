"""Runs `torch-rknn` in the test's own process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from torch_rknn.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def torch_rknn_command(*arguments, piped=None, typed=""):
    """Standard input is a pipe of the bytes `piped`, or else a terminal at which `typed` is typed."""
    stdin = io.TextIOWrapper(io.BytesIO(typed.encode() if piped is None else piped))
    stdin.isatty = lambda: piped is None
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch("sys.stdin", stdin),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as end,
    ):
        main([str(argument) for argument in arguments])
    return Outcome(end.value.code or 0, out.getvalue(), err.getvalue())


def json_of(*arguments, **stdin):
    outcome = torch_rknn_command(*arguments, "--json", **stdin)
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def error_of(*arguments, **stdin):
    outcome = torch_rknn_command(*arguments, **stdin)
    assert (outcome.status, outcome.out) == (1, ""), outcome
    (line,) = outcome.err.splitlines()
    assert line.startswith("error: ")
    return line
