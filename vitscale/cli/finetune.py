"""`vitscale finetune`: train as `vitscale pretrain` does, but from the weights of --init."""

from collections.abc import Sequence

from vitscale.cli import pretrain
from vitscale.cli.parser import Parser


def run(parser: Parser, args: Sequence[str]) -> None:
    pretrain.run(parser, args, needs_init=True)
