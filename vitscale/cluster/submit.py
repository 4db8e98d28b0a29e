"""On the login node: check everything, freeze the code, and queue the jobs."""

import logging
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from vitscale.cluster.queue import PYTHON, enqueue, sbatch_script
from vitscale.cluster.submission import Submission, freeze_code
from vitscale.config import Config
from vitscale.config.slurm import SlurmConfig
from vitscale.errors import Failure, UserError
from vitscale.run_folder import GROUP, Group, RunFolder, fresh_folder
from vitscale.training.checkpointing import check_resumable, final_step
from vitscale.training.lock import refuse_if_held
from vitscale.training.spec import RunSpec, make_spec
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import newest_step, read_headers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    """One run of a sweep or a chain, checked."""

    run: RunFolder
    config: Config
    slurm: SlurmConfig
    swept: dict[str, str]
    total_steps: int
    followers: list["Member"] = field(default_factory=list)  # they start from its final weights

    @property
    def is_finished(self) -> bool:
        return self.run.model.exists() and newest_step(self.run.checkpoints) == self.total_steps

    def with_followers(self) -> Iterator["Member"]:
        yield self
        for follower in self.followers:
            yield from follower.with_followers()


def submit(config: Config, slurm: SlurmConfig) -> None:
    planned = RunFolder(Path(config.output or "runs/NEW").expanduser().absolute())
    if Group.of(planned.path):
        raise UserError(f"{planned.path} holds a sweep or a chain. Change --output.")
    if job := _live_job(planned):
        raise UserError(f"{job} for {planned.path}. Cancel it first.")
    check(config, slurm, planned)
    refuse_if_held(planned.lock)
    if slurm.dry_run:
        print(sbatch_script(Submission(planned.slurm / "NEW"), slurm))
        return

    submission = Submission.create(RunFolder.create(config.output), config, slurm)
    if slurm.local:
        os.execve(sys.executable, *_local_command(submission))
    try:
        job_id = enqueue(submission, slurm)
    except UserError:
        shutil.rmtree(submission.path)
        raise
    log.info("Submitted job %s. Its log is %s", job_id, submission.path / f"{job_id}_0_log.out")
    log.info("Follow it with: vitscale status %s", shlex.quote(str(submission.run.path)))


def check(
    config: Config, slurm: SlurmConfig, run: RunFolder, origin: ModelCard | None = None
) -> RunSpec:
    """`origin` stands for the weights of `init`, where an earlier job has yet to train them."""
    if not (slurm.local or slurm.dry_run or shutil.which("sbatch")):
        raise UserError("There is no sbatch here. Submit from a login node, or use --slurm.local.")
    if not str(run.path).isprintable() or set(str(run.path)) & set("%\\"):
        raise UserError(
            f"Slurm can't log to {str(run.path)!r}. Give --output no %, backslash or line break."
        )
    spec = make_spec(config, slurm.nodes * slurm.ranks_per_node, slurm.gpus_per_node > 0, origin)
    run.refuse_foreign_files()
    check_resumable(run, spec)
    return spec


def end_of(run: RunFolder, spec: RunSpec) -> int:
    headers = read_headers(run.checkpoints, aloud=False)
    return final_step(headers[max(headers)] if headers else None, spec)


def submit_group(folder: Path, firsts: list[Member]) -> None:
    """What has finished, or still has a job, is left as it is."""
    members = [member for first in firsts for member in first.with_followers()]
    if len({(member.slurm.local, member.slurm.dry_run) for member in members}) > 1:
        raise UserError(
            "slurm.local and slurm.dry_run hold for all runs. Give them in the first part."
        )
    if RunFolder(folder).lock.exists() or Submission.latest_queued(RunFolder(folder)):
        raise UserError(f"{folder} holds a single run. Change --output.")
    due = [member for first in firsts for member in _due(first)]
    if firsts[0].slurm.dry_run:
        for member in (each for first in due for each in first.with_followers()):
            print(sbatch_script(Submission(member.run.slurm / "NEW"), member.slurm))
        return

    RunFolder.create(str(folder))
    earlier = Group.of(folder) or Group(runs={})
    Group(runs=earlier.runs | {m.run.path.name: m.swept for m in members}).write(folder / GROUP)
    if not due:
        return
    code = freeze_code(fresh_folder(RunFolder(folder).slurm) / "code")
    submissions = [_create(member, code) for member in due]
    if firsts[0].slurm.local:
        _run_here(submissions)
        return
    for number, submission in enumerate(submissions):
        try:
            job_id = enqueue(submission, submission.job.slurm)
        except UserError as refusal:
            for unqueued in submissions[number:]:
                unqueued.record_refusal(refusal)
            raise UserError(f"{refusal}\nThe same command again queues the rest.") from refusal
        log.info("Submitted job %s for %s.", job_id, submission.run.path.name)
    log.info("Follow them with: vitscale status %s", shlex.quote(str(folder)))


def _due(member: Member) -> Iterator[Member]:
    """The runs, of it and its followers, that can be queued now."""
    name = member.run.path.name
    if job := _live_job(member.run):
        log.info("%s for %s. It is left as it is, with all that follows it.", job, name)
    elif member.is_finished:
        log.info("%s has finished.", name)
        for follower in member.followers:
            yield from _due(follower)
    else:
        refuse_if_held(member.run.lock)
        for follower in member.followers:
            if newest_step(follower.run.checkpoints) or _live_job(follower.run):
                raise UserError(
                    f"{follower.run.path} began from other weights than {name} will now end with. "
                    "Move it away, or change --output."
                )
        yield member


def _create(member: Member, code: Path) -> Submission:
    run = RunFolder.create(str(member.run.path))
    submission = Submission.create(run, member.config, member.slurm, code)
    submission.record_followers([_create(follower, code) for follower in member.followers])
    return submission


def _live_job(run: RunFolder) -> str | None:
    earlier = Submission.latest_queued(run)
    state = earlier.state_in_queue() if earlier else None
    return f"Job {earlier.job_id} is already {state}" if earlier and state else None


def _run_here(submissions: list[Submission]) -> None:
    """One after another. A run that fails holds up only its followers."""
    failed, waiting = [], submissions[::-1]
    while waiting:
        submission = waiting.pop()
        command, env = _local_command(submission)
        subprocess.run(command, env=env)
        ending = submission.report.ending if submission.report else "failed"
        if ending == "interrupted":
            return
        waiting += submission.followers[::-1] * (ending == "finished")
        failed += [submission.run.path.name] * (ending == "failed")
    if failed:
        raise Failure(f"These runs failed: {', '.join(failed)}.")


def _local_command(submission: Submission) -> tuple[list[str], dict[str, str]]:
    """Under torchrun, since submitit's local executor would let the ranks outlive a dead one."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node"]
    job = ["--no-python", *PYTHON, "-m", "vitscale.cluster.job", str(submission.path)]
    path = os.pathsep.join(filter(None, [str(submission.code), os.environ.get("PYTHONPATH")]))
    command = [*PYTHON, *torchrun, str(submission.job.slurm.ranks_per_node), *job]
    return command, os.environ | {"PYTHONPATH": path}
