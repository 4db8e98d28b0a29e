"""One submission's folder: the code and config that its job runs, and how its attempts ended."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

import vitscale
from vitscale.cluster.slurm import job_state
from vitscale.config import Config
from vitscale.config.recipe_files import find_ds_config
from vitscale.config.section import Section
from vitscale.config.slurm import SlurmConfig
from vitscale.errors import UserError
from vitscale.files import write_text
from vitscale.training.folder import RunFolder, fresh_folder

# job.json holds no credentials. They reach the job in its environment, which Slurm keeps private.
_CREDENTIALS = "VITSCALE_JOB_CREDENTIALS"
_MAX_VARIABLE_BYTES = 120_000  # Linux allows 128 KiB


class Job(BaseModel):
    format_version: Literal[1] = 1
    config: Config
    slurm: SlurmConfig


class Report(BaseModel):
    """What the ranks say as an attempt ends. A crash says nothing."""

    ending: Literal["finished", "stopped", "interrupted", "failed"]
    message: str = ""


class Crashes(BaseModel):
    in_a_row: int = 0
    at_checkpoint: int = 0  # the newest checkpoint's step when they happened


@dataclass(frozen=True)
class Submission:
    path: Path

    @classmethod
    def create(cls, run: RunFolder, config: Config, slurm: SlurmConfig) -> "Submission":
        """Copy all that the job reads from the checkout, which may change while it is queued."""
        _pass_on_credentials(config)
        submission = cls(fresh_folder(run.slurm))
        shutil.copytree(
            Path(vitscale.__file__).parent,
            submission.code / "vitscale",
            ignore=shutil.ignore_patterns("__pycache__"),
        )
        ds_config = shutil.copyfile(
            find_ds_config(config.ds_config), submission.path / "ds_config.json"
        )
        config = config.model_copy(update={"output": str(run.path), "ds_config": str(ds_config)})
        submission.record_job(Job(config=config, slurm=slurm))
        return submission

    @classmethod
    def latest_queued(cls, run: RunFolder) -> "Submission | None":
        ids = sorted(run.slurm.glob("*/job_id"), key=lambda path: path.parent.name)
        return cls(ids[-1].parent) if ids else None

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parents[1])

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def job(self) -> Job:
        content = json.loads((self.path / "job.json").read_bytes())
        for section, settings in json.loads(os.environ.get(_CREDENTIALS, "{}")).items():
            content["config"][section] |= settings
        return Job.model_validate(content)

    def record_job(self, job: Job) -> None:
        write_text(self.path / "job.json", job.model_dump_json(indent=2))

    @property
    def job_id(self) -> str:
        return (self.path / "job_id").read_text()

    def state_in_queue(self) -> str | None:
        """None once the job has left the queue, and on a machine without Slurm."""
        return job_state(self.job_id) if shutil.which("squeue") else None

    def record_job_id(self, job_id: str) -> None:
        write_text(self.path / "job_id", job_id)

    @property
    def bad_node_file(self) -> Path:
        """It names the node where this attempt first met a failing GPU."""
        return self.path / "bad_node"

    @property
    def report_file(self) -> Path:
        return self.path / "report.json"

    @property
    def report(self) -> Report | None:
        file = self.report_file
        return Report.model_validate_json(file.read_bytes()) if file.exists() else None

    def record_report(self, report: Report) -> None:
        write_text(self.report_file, report.model_dump_json())

    def count_crash(self, checkpoint_step: int) -> int:
        """Returns the crashes in a row since the checkpoints last advanced."""
        file = self.path / "crashes.json"
        before = Crashes.model_validate_json(file.read_bytes()) if file.exists() else Crashes()
        in_a_row = 1 + (before.in_a_row if checkpoint_step <= before.at_checkpoint else 0)
        write_text(
            file, Crashes(in_a_row=in_a_row, at_checkpoint=checkpoint_step).model_dump_json()
        )
        return in_a_row


def _pass_on_credentials(config: Config) -> None:
    def masked(section: Section) -> dict[str, object]:
        saved = section.model_dump()
        return {name: value for name, value in section if value != saved[name]}

    settings = json.dumps({"data": masked(config.data), "fewshot": masked(config.fewshot)})
    if len(settings) > _MAX_VARIABLE_BYTES:
        raise UserError(
            "The URLs with credentials are too many for the job's environment. "
            "Use a brace pattern, or list them in a wids file."
        )
    os.environ[_CREDENTIALS] = settings
