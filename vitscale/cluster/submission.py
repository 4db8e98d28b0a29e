"""One submission's folder: the code and config that its job runs, and how its attempts ended."""

import json
import os
import re
import shutil
import site
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import vitscale
from vitscale.cluster.slurm import job_state
from vitscale.config import Config
from vitscale.config.loading import find_ds_config
from vitscale.config.plugins import module_name
from vitscale.config.section import Origins, Presets, Section
from vitscale.config.slurm import SlurmConfig
from vitscale.credentials import MASK
from vitscale.errors import Damaged, UserError, storage_failure
from vitscale.runtime.processes import command_began
from vitscale.store import upgrade
from vitscale.store.access import PRIVATE_FOLDER
from vitscale.store.atomic import write_text
from vitscale.store.json_files import EDITED_ON_PURPOSE, StoredFile
from vitscale.store.run_folder import RunFolder, fresh_folder

# job.json holds no credentials. They reach the job in its environment, which Slurm keeps private.
_CREDENTIALS = "VITSCALE_JOB_CREDENTIALS"
_MAX_VARIABLE_BYTES = 120_000  # Linux allows 128 KiB
_LARGEST_PLUGIN_FILE = 2**24


class Job(StoredFile):
    """A submission's job.json, which says what the job runs."""

    fix = f"Submit the run again. {EDITED_ON_PURPOSE}"
    format_version: int = 3
    config: Config
    presets: Presets = Presets()  # The job passes these on to its checkpoints.
    slurm: SlurmConfig
    submitted_ns: int = 0  # The job may use the copies of pipes that were made since.
    after: str | None = None  # in a chain, the run that must finish first
    followers: list[str] = []  # the submissions that wait for this one

    @classmethod
    def upgrade(cls, content: dict[str, Any], path: Any) -> None:
        upgrade.job(content)


class Report(StoredFile):
    """How an attempt ended, as rank 0 reports it. A crash leaves no report."""

    fix = "The job's log says how it ended."
    ending: Literal["finished", "stopped", "interrupted", "failed"]
    message: str = ""


class Crashes(StoredFile):
    fix = "The count of crashes starts again."
    in_a_row: int = 0
    at_checkpoint: int = 0  # the newest checkpoint's step when they happened


@dataclass(frozen=True)
class Submission:
    """The folder of one submission, under the run's slurm/."""

    path: Path

    @classmethod
    def create(
        cls, run: RunFolder, config: Config, slurm: SlurmConfig, code: Path | None = None
    ) -> "Submission":
        """Copy all that the job reads from the checkout, which may change while it is queued.

        `code` is a copy of the package that several jobs share.
        """
        submission = cls(fresh_folder(run.slurm, PRIVATE_FOLDER))  # Its script may hold tokens.
        try:
            submission._fill(config, slurm, code)
        except BaseException:
            shutil.rmtree(submission.path)
            raise
        return submission

    def _fill(self, config: Config, slurm: SlurmConfig, code: Path | None) -> None:
        _pass_on_credentials(self, config)
        if code:
            self.code.symlink_to(os.path.relpath(code, self.path))
        else:
            freeze_code(self.code)
        _freeze_plugins(config.plugins, self.plugins)
        ds_config = shutil.copyfile(find_ds_config(config.ds_config), self.path / "ds_config.json")
        paths = {"output": str(self.run.path), "ds_config": str(ds_config)}
        config = config.model_copy(update=paths)
        presets = config.origins.presets
        self.record_job(
            Job(config=config, presets=presets, slurm=slurm, submitted_ns=command_began())
        )

    @classmethod
    def latest_queued(cls, run: RunFolder) -> "Submission | None":
        ids = sorted(run.slurm.glob("*/job_id"), key=lambda path: path.parent.name)
        return cls(ids[-1].parent) if ids else None

    @classmethod
    def latest(cls, run: RunFolder) -> "Submission | None":
        """Return the newest submission. In a sweep or a chain, it may not be queued yet."""
        paths = [job.parent for job in run.slurm.glob("*/job.json")]
        return cls(max(paths, key=lambda path: path.name)) if paths else None

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path.parents[1])

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def plugins(self) -> Path:
        return self.path / "plugins"

    @property
    def job(self) -> Job:
        """The content of job.json, with the credentials that the environment holds for it."""
        job = Job.read(self.path / "job.json")
        if masked := _credentials().get(str(self.path)):
            content = job.model_dump(mode="json")
            for section, settings in masked.items():
                content["config"][section] |= settings
            job = Job.model_validate(content)
        job.config = job.config.with_origins(Origins(presets=job.presets))
        return job

    def record_job(self, job: Job) -> None:
        job.write(self.path / "job.json")

    @property
    def job_id(self) -> str | None:
        file = self.path / "job_id"
        if not file.exists():
            return None
        if not re.fullmatch(r"\d+", job_id := file.read_text(errors="replace").strip()):
            raise Damaged(
                f"{file} is damaged. Delete it, once `squeue --me` shows no job of this run."
            )
        return job_id

    def state_in_queue(self) -> str | None:
        """Return the job's state, or None if it has left the queue or there is no Slurm."""
        return job_state(self.job_id) if self.job_id and shutil.which("squeue") else None

    def record_job_id(self, job_id: str) -> None:
        write_text(self.path / "job_id", job_id)

    @property
    def followers(self) -> list["Submission"]:
        """The submissions that are queued when this run has finished."""
        return [Submission(Path(path)) for path in self.job.followers]

    def record_followers(self, followers: list["Submission"]) -> None:
        paths = [str(follower.path) for follower in followers]
        self.record_job(self.job.model_copy(update={"followers": paths}))
        for follower in followers:
            follower.record_job(follower.job.model_copy(update={"after": self.run.path.name}))

    @property
    def report_file(self) -> Path:
        return self.path / "report.json"

    @property
    def report(self) -> Report | None:
        return Report.read_if_sound(self.report_file)

    def record_report(self, report: Report) -> None:
        report.write(self.report_file)

    def record_refusal(self, refusal: UserError) -> None:
        self.record_report(Report(ending="failed", message=str(refusal)))

    def count_crash(self, checkpoint_step: int) -> int:
        """Record a crash, and return how many there were since the checkpoints last advanced."""
        file = self.path / "crashes.json"
        before = Crashes.read_if_sound(file) or Crashes()
        in_a_row = 1 + (before.in_a_row if checkpoint_step <= before.at_checkpoint else 0)
        Crashes(in_a_row=in_a_row, at_checkpoint=checkpoint_step).write(file)
        return in_a_row


def freeze_code(folder: Path) -> Path:
    """Copy the vitscale package into `folder`."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(
        Path(vitscale.__file__).parent, folder / "vitscale", ignore=ignore, copy_function=_copy
    )
    return folder


def _copy(source: str, target: str) -> None:
    """Copy a file, and stop at an OSError. copytree would go on, and list one for each file."""
    try:
        shutil.copy2(source, target)
    except OSError as error:
        raise storage_failure("Can't copy the job's code", error) from error


def _freeze_plugins(entries: Sequence[str], folder: Path) -> None:
    """Copy the plug-ins, and the modules beside them that they import, but no installed package."""
    files = (Path(sys.modules[module_name(entry)].__file__ or "") for entry in entries)
    depths = (module_name(entry).count(".") for entry in entries)
    roots = {f.parents[d + (f.stem == "__init__")] for f, d in zip(files, depths, strict=True)}
    installed = {*site.getsitepackages(), site.getusersitepackages()}
    for root in (root for root in roots if str(root) not in installed):
        folder.mkdir(exist_ok=True)
        for name in {name.partition(".")[0] for name in sys.modules} - {"vitscale"}:
            module = sys.modules.get(name)
            if getattr(module, "__file__", None) == str(root / f"{name}.py"):
                shutil.copy(root / f"{name}.py", folder)
            elif (root / name).is_dir() and str(root / name) in getattr(module, "__path__", ()):
                shutil.copytree(
                    root / name, folder / name, ignore=_all_but_code, copy_function=_copy
                )


def _all_but_code(folder: str, names: list[str]) -> list[str]:
    """Return the names not to copy: a package may hold data, runs, or secrets such as .env."""

    def is_code(path: Path) -> bool:
        if path.is_dir():
            return any(path.glob("*.py"))
        return path.is_file() and path.stat().st_size <= _LARGEST_PLUGIN_FILE

    return [name for name in names if name[0] == "." or not is_code(Path(folder, name))]


def _credentials() -> dict[str, Any]:
    """Return, for each submission, the true values of the settings that job.json masks."""
    return json.loads(os.environ.get(_CREDENTIALS, "{}"))


def _pass_on_credentials(submission: Submission, config: Config) -> None:
    def masked(section: Section) -> dict[str, object]:
        saved = section.model_dump()
        return {
            name: value
            for name, value in section
            if MASK in str(saved[name]) and value != saved[name]
        }

    sections = {name: section for name, section in config if isinstance(section, Section)}
    secret = {name: found for name, section in sections.items() if (found := masked(section))}
    settings = json.dumps(_credentials() | ({str(submission.path): secret} if secret else {}))
    if len(settings) > _MAX_VARIABLE_BYTES:
        raise UserError(
            "The URLs with credentials are too many for the job's environment. "
            "Use a brace pattern, or list them in a wids file."
        )
    os.environ[_CREDENTIALS] = settings
