"""The `vitscale` command. Each command's module imports its heavy parts only when it runs."""

import sys
import time
from collections.abc import Sequence
from importlib import import_module

from vitscale import __version__
from vitscale.cli.parser import Parser
from vitscale.console import show_log
from vitscale.errors import Failure
from vitscale.launcher import placement

_COMMANDS = {
    "pretrain": "Train a ViT from scratch. With no data, run the demo.",
    "pack": "Turn a tree of class folders into shuffled shards.",
}
_SECONDS_FOR_RANK_0 = 15


def main(argv: Sequence[str] | None = None) -> None:
    # The deepspeed launcher puts --local_rank=N first. The environment says the same.
    args = [
        a for a in (sys.argv[1:] if argv is None else argv) if not a.startswith("--local_rank=")
    ]
    show_log()
    try:
        command = _parser().parse_args(args[:1]).command
        parser = Parser(prog=f"vitscale {command}", description=_COMMANDS[command])
        import_module(f"vitscale.cli.{command}").run(parser, args[1:])
    except Failure as failure:
        _exit_with(failure)


def _parser() -> Parser:
    listing = "\n".join(f"  {name:10}{summary}" for name, summary in _COMMANDS.items())
    parser = Parser(
        prog="vitscale",
        description=f"Train Vision Transformers at scale.\n\ncommands:\n{listing}",
    )
    parser.add_argument("command", choices=_COMMANDS, metavar="COMMAND", help="see COMMAND --help")
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def _exit_with(failure: Failure) -> None:
    rank = placement().rank
    if rank:
        # Most failures are common to all ranks: rank 0 tells of it and the launcher ends the rest.
        time.sleep(_SECONDS_FOR_RANK_0)
    print(f"error{f' on rank {rank}' if rank else ''}: {failure}", file=sys.stderr, flush=True)
    sys.exit(failure.exit_status)
