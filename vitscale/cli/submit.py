"""vitscale submit"""

from collections.abc import Sequence

from vitscale.cli.parser import Parser, take_section
from vitscale.cli.sources import run_config
from vitscale.config.slurm import SlurmConfig


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_argument(
        "job", choices=["pretrain", "finetune"], help="The command that the job runs."
    )
    parser.add_settings(SlurmConfig, prefix="slurm.")
    parser.add_run_settings()
    parser.usage = "%(prog)s pretrain|finetune [--slurm.SETTING VALUE] ... [its flags]"
    flags = parser.parse(args)
    needs_init = flags.pop("job") == "finetune"
    slurm = SlurmConfig.parse(take_section(flags, "slurm"), section="slurm")
    config = run_config(flags, needs_init=needs_init)

    from vitscale.cluster.submit import submit

    submit(config, slurm)
