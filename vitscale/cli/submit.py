"""vitscale submit"""

from collections.abc import Sequence

from vitscale.cli.parser import Parser, run_config, take_section
from vitscale.config.slurm import SlurmConfig


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_argument("job", choices=["pretrain"], help="The command that the job runs.")
    parser.add_settings(SlurmConfig, prefix="slurm.")
    parser.add_run_settings()
    parser.usage = "%(prog)s pretrain [--slurm.SETTING VALUE] ... [the flags of pretrain]"
    flags = parser.parse(args)
    del flags["job"]
    slurm = SlurmConfig.parse(take_section(flags, "slurm"), section="slurm")
    config = run_config(flags)

    from vitscale.cluster.submit import submit

    submit(config, slurm)
