"""The --slurm settings, which say what a job asks of Slurm."""

import operator
import re
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from vitscale.config.section import Section
from vitscale.errors import UserError

_MEMORY_GB_PER_GPU = 48
# The job's ranks, logs and requeueing depend on these options, so a user may not set them.
_RESERVED = {"nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "gpus-per-task", "time"}
_RESERVED |= {"signal", "no-requeue", "output", "error", "open-mode", "array", "chdir"}


def _one_line(text: str) -> str:
    if not text.isprintable() or "\\" in text:
        raise ValueError(
            f"{text!r} can't stand in an #SBATCH line: use no line break or backslash."
        )
    return text


Text = Annotated[str, AfterValidator(_one_line)]


class SlurmConfig(Section):
    nodes: PositiveInt = 1
    """Number of nodes."""
    gpus_per_node: NonNegativeInt = 1
    """GPUs, and so ranks, on each node, unless options ask for them. 0: one CPU rank a node."""
    cpus_per_gpu: PositiveInt = 10
    """CPUs for each rank: one drives the GPU and the others load data."""
    mem_gb: PositiveInt | None = None
    """Host memory for each node. Unset: 48 for each GPU."""
    time: str = "1-00:00:00"
    """Time limit of each attempt, as sbatch takes it: minutes, H:MM:SS or D-HH:MM:SS."""
    warning_seconds: Annotated[int, Field(ge=10, le=65535)] | None = None
    """How long before the limit the job saves and requeues. Unset: 300, or half a short limit."""
    partition: Text | None = None
    """The partition."""
    account: Text | None = None
    """The account to charge."""
    constraint: Text | None = None
    """Features that the nodes must have."""
    name: Text | None = None
    """The job's name. Unset: the run folder's."""
    options: tuple[Text, ...] = ()
    """More sbatch options, without their dashes: qos=high exclusive."""
    setup: tuple[str, ...] = ()
    """Shell lines to run before the ranks start, such as 'module load cuda'."""
    max_crashes: PositiveInt = 3
    """Give up after this many crashes or stalls in a row with no new checkpoint."""
    dry_run: bool = False
    """Make the checks and print the sbatch script, but queue nothing."""
    local: bool = False
    """Run the job on this machine, in the foreground, without Slurm."""

    @model_validator(mode="before")
    @classmethod
    def _count_gpus_in_options(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("options") and "gpus_per_node" not in values:
            asked = cls.parse(values | {"gpus_per_node": 1}, section="slurm").gpus_in_options
            return values | {"gpus_per_node": asked} if asked else values
        return values

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: tuple[str, ...]) -> tuple[str, ...]:
        for name in map(_option_name, options):
            if not re.fullmatch(r"[a-z][a-z-]+", name):
                raise ValueError(f"{name!r} is not an sbatch option's long name, as in qos=high.")
            if name in _RESERVED:
                raise ValueError(f"{name} is set by vitscale, from the other --slurm flags.")
        return options

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.local and self.nodes > 1:
            raise ValueError("local runs on one node. Leave out slurm.nodes.")
        if 60 * self.minutes <= self.warning:
            raise ValueError(
                f"time {self.time} must be longer than warning_seconds {self.warning}."
            )
        return self

    @property
    def warning(self) -> int:
        return self.warning_seconds or min(300, 30 * self.minutes)

    @property
    def ranks_per_node(self) -> int:
        return max(1, self.gpus_per_node)

    @property
    def node_memory_gb(self) -> int:
        return self.mem_gb or _MEMORY_GB_PER_GPU * self.ranks_per_node

    @property
    def extra_options(self) -> dict[str, str | bool]:
        """Return the options by name. Generic resources add up, so those are joined."""
        options: dict[str, str | bool] = {}
        for option in self.options:
            name, value = _option_name(option), option.partition("=")[2]
            value = f"{options[name]},{value}" if name == "gres" and name in options else value
            options[name] = value if "=" in option else True
        return options

    @property
    def gpus_in_options(self) -> int | None:
        """The GPUs for each node that `options` ask for, as gres=gpu:a100:4 and gpus=16 do."""
        options = {name: str(value).split(",") for name, value in self.extra_options.items()}
        of_gres = [gres for gres in options.get("gres", ()) if gres.partition(":")[0] == "gpu"]
        if not (asked := of_gres or options.get("gpus-per-node") or options.get("gpus")):
            return None
        last_parts = (request.rpartition(":")[2] for request in asked)
        count = sum(int(part) if part.isdecimal() else 1 for part in last_parts)
        nodes = self.nodes if asked is options.get("gpus") else 1
        if count % nodes:
            raise UserError(f"The {count} GPUs of slurm.options don't divide among {nodes} nodes.")
        return count // nodes

    def avoiding(self, node: str, after_job: str) -> Self:
        """Return the settings of the job that takes over from one that found `node` broken."""
        excluded = ",".join(filter(None, [str(self.extra_options.get("exclude", "")), node]))
        kept = [o for o in self.options if _option_name(o) not in ("exclude", "dependency", "hold")]
        options = (*kept, f"exclude={excluded}", f"dependency=afterany:{after_job}")
        return self.model_copy(update={"options": options})

    @property
    def minutes(self) -> int:
        match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", self.time)
        if not match:
            raise ValueError(f"time {self.time!r} must be minutes, H:MM:SS or D-HH:MM:SS.")
        fields = [int(field) for field in match[2].split(":")]
        # Without days, sbatch reads one or two fields as minutes and seconds.
        units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
        seconds = 86400 * int(match[1] or 0) + sum(map(operator.mul, fields, units))
        return -(-seconds // 60)


def _option_name(option: str) -> str:
    return option.partition("=")[0].lstrip("-").replace("_", "-")
