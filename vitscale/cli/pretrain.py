"""`vitscale pretrain`: train a model, or resume its run."""

from collections.abc import Sequence

from vitscale.cli.parser import Parser
from vitscale.store.access import keep_compile_caches_private
from vitscale.training.configuration import run_config


def run(parser: Parser, args: Sequence[str], needs_init: bool = False) -> None:
    parser.add_run_settings()
    config = run_config(parser.parse(args), needs_init=needs_init)
    keep_compile_caches_private()

    from vitscale.engine.world import leave_world
    from vitscale.training.loop import pretrain

    pretrain(config)
    leave_world()
