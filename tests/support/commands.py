"""A `vitscale` command in this process, which saves importing torch again."""

import csv
import io
import json
import logging
import os
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from tests.support.ranks import run_ranks
from vitscale.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def call(*words):
    logger, out, err, status = logging.getLogger("vitscale"), io.StringIO(), io.StringIO(), 0
    kept = {name: getattr(logger, name) for name in ("handlers", "propagate", "level")}
    with (
        patch.multiple(logger, **kept),
        patch.dict(os.environ),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main(list(map(str, words)))
        except SystemExit as ending:
            status = ending.code
    return Result(status, out.getvalue(), err.getvalue())


def succeed(*words):
    """Gives what it printed."""
    status, out, err = call(*words)
    assert status == 0, out + err
    return out


def refusal(*words):
    """Gives the message."""
    status, out, err = call(*words)
    assert status == 2, out + err
    return err


def check(*words):
    """The exit status and the report of `vitscale check`."""
    status, report, _ = call("check", "--json", *words)
    return status, json.loads(report)


def remarks(report):
    return " ".join([problem["message"] for problem in report["problems"]] + report["notes"])


def evaluate(ranks, *words):
    status, out, err = run_ranks(ranks, call, "evaluate", "--json", "--data.workers", 0, *words)[0]
    assert status == 0, err
    return json.loads(out)


def rows_of(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))
