"""`vitscale submit` queues a run, a sweep or a chain of runs on Slurm."""

import argparse
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vitscale.cli.parser import Parser, take_section
from vitscale.config.slurm import SlurmConfig
from vitscale.credentials import redact_address, redact_command
from vitscale.errors import UserError
from vitscale.store.run_folder import RunFolder
from vitscale.training.configuration import config_after, output_of, run_config

if TYPE_CHECKING:
    from vitscale.cluster.submit import Member
    from vitscale.training.spec import RunSpec

_MAX_RUNS = 1000
_MAX_NAME_LENGTH = 200


class _Variant(NamedTuple):
    """The flags of one part of a chain (`--then` separates the parts) at one point of its sweep."""

    flags: dict[str, Any]
    swept: dict[str, str]


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    add("job", choices=["pretrain", "finetune"], help="The command that the job runs.")
    add(
        "--sweep",
        nargs="+",
        action="append",
        default=[],
        metavar=("SETTING", "VALUE"),
        help="A run for each value. Repeat it for a grid.",
    )
    add(
        "--then",
        action="store_true",
        default=argparse.SUPPRESS,
        help="What follows is another job and its flags. It starts from this one's final weights.",
    )
    parser.add_run_settings()
    parser.add_settings((f"slurm.{name}", field) for name, field in SlurmConfig.settings())
    parser.usage = (
        "%(prog)s pretrain|finetune [--slurm.SETTING VALUE] ... [its flags] "
        "[--sweep SETTING VALUE ...] [--then finetune ...]"
    )
    parts: list[list[str]] = [[]]
    for word in args:
        if word == "--then":
            parts.append([])
        else:
            parts[-1].append(word)
    grids = [_sweep_grid(parser, part) for part in parts]
    count = math.prod(len(values) for grid in grids for values in grid.values())
    if count > _MAX_RUNS:
        raise UserError(f"The sweep has {count:,} runs. The limit is {_MAX_RUNS:,}.")
    variants = [
        list(_variants(parser, part, grid)) for part, grid in zip(parts, grids, strict=True)
    ]
    if len(parts) == 1 and not grids[0]:
        _submit_one(variants[0][0].flags)
    else:
        _submit_group(variants)


def _submit_one(flags: dict[str, Any]) -> None:
    needs_init = flags.pop("job") == "finetune"
    slurm = SlurmConfig.parse(take_section(flags, "slurm"), section="slurm")
    config = run_config(flags, needs_init=needs_init, is_queued=True)

    from vitscale.cluster.submit import submit

    submit(config, slurm)


def _sweep_grid(parser: Parser, part: list[str]) -> dict[str, list[str]]:
    """Return the values of each setting that this part sweeps."""
    flags, grid = parser.parse(part), {}
    for written, *values in flags["sweep"]:
        name = written.replace("-", "_")
        if not values:
            raise UserError(f"Give --sweep {name} its values, as in --sweep optim.lr 1e-3 3e-3.")
        if name in ("output", "sweep", "then"):
            raise UserError(f"{name} can't be swept.")
        if name in grid or (name in flags and name != "recipe"):
            raise UserError(f"{name} is given twice. Give all its values to one --sweep.")
        grid[name] = values
    return grid


def _variants(parser: Parser, part: list[str], grid: dict[str, list[str]]) -> Iterator[_Variant]:
    for values in itertools.product(*grid.values()):
        swept = dict(zip(grid, values, strict=True))
        flags = parser.parse([*part, *(f"--{name}={value}" for name, value in swept.items())])
        del flags["sweep"]
        for name, value in swept.items():
            swept[name] = redact_command(value) if name == "slurm.setup" else redact_address(value)
        yield _Variant(flags, swept)


def _submit_group(parts: list[list[_Variant]]) -> None:
    if not (output := output_of(parts[0][0].flags)):
        raise UserError("Give --output, the folder that is to hold the runs.")
    for name in "output", "init":
        if any(name in part[0].flags for part in parts[1:]):
            raise UserError(f"--{name} belongs before the first --then. Later parts derive theirs.")
    folder, names = Path(output).expanduser().absolute(), set()

    from vitscale.cluster.submit import Member, check, last_step_of, submit_group

    def members(number: int, earlier: "tuple[Member, RunSpec] | None") -> "Iterator[Member]":
        """Yield the checked runs of part `number` that follow `earlier`, with their followers."""
        for variant in parts[number] if number < len(parts) else ():
            swept = (earlier[0].swept if earlier else {}) | variant.swept
            run = RunFolder(folder / _folder_name(number + 1 if len(parts) > 1 else None, swept))
            if run.path.name in names:
                raise UserError(f"Two runs would share {run.path}. Sweep values that differ more.")
            names.add(run.path.name)

            flags = variant.flags | {"output": str(run.path)}
            needs_init, slurm = flags.pop("job") == "finetune", take_section(flags, "slurm")
            slurm = (earlier[0].slurm.model_dump() if earlier else {}) | slurm
            try:
                settings = SlurmConfig.parse(slurm, section="slurm")
                if earlier:
                    config, origin = config_after(flags, earlier[1])
                else:
                    config, origin = run_config(flags, needs_init=needs_init, is_queued=True), None
                spec = check(config, settings, run, origin)
            except UserError as error:
                raise UserError(f"In the run {run.path.name}: {error}") from error
            member = Member(run, config, settings, swept, last_step_of(run, spec))
            member.followers.extend(members(number + 1, (member, spec)))
            yield member

    submit_group(folder, list(members(0, None)))


def _folder_name(part: int | None, swept: dict[str, str]) -> str:
    """Return a name such as optim.lr=1e-3,train.seed=0. In a chain, the part's number is first."""
    values = ",".join(f"{name}={value}" for name, value in swept.items())
    name = "-".join(filter(None, [str(part or ""), values]))
    return re.sub(r"[^\w.,=+-]", "_", name, flags=re.ASCII)[:_MAX_NAME_LENGTH]
