"""A `vitscale` command in this process, which saves importing torch again."""

import io
import logging
import os
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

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
