"""vitscale pretrain"""

from collections.abc import Sequence

from vitscale.cli.parser import Parser, run_config


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_run_settings()
    config = run_config(parser.parse(args))

    from vitscale.engine.world import leave_world
    from vitscale.training.loop import pretrain

    pretrain(config)
    leave_world()
