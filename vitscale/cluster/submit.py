"""Checks a run on the login node, freezes the code, and queues the jobs."""

import logging
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from vitscale.cluster.queue import PYTHON, enqueue, sbatch_script
from vitscale.cluster.submission import Submission, freeze_code
from vitscale.config import Config
from vitscale.config.plugins import chosen
from vitscale.config.slurm import SlurmConfig
from vitscale.errors import Failure, UserError
from vitscale.runtime.processes import STOP_SIGNALS, die_with, wait_for_ranks
from vitscale.store.run_folder import GROUP, Group, RunFolder, fresh_folder
from vitscale.training.checkpointing import Start, check_resumable, final_step
from vitscale.training.lock import refuse_if_held
from vitscale.training.sinks.tracker import Tracker
from vitscale.training.spec import RunSpec, make_spec
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import newest_step, starting_checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Member:
    """One run of a sweep or a chain, which has passed its checks."""

    run: RunFolder
    config: Config
    slurm: SlurmConfig
    swept: dict[str, str]
    total_steps: int
    followers: list["Member"] = field(default_factory=list)  # They start from its final weights.

    @property
    def is_finished(self) -> bool:
        return self.run.model.exists() and newest_step(self.run.checkpoints) == self.total_steps

    def with_followers(self) -> Iterator["Member"]:
        yield self
        for follower in self.followers:
            yield from follower.with_followers()


def submit(config: Config, slurm: SlurmConfig) -> None:
    """Check and queue one run. slurm.local runs it here, and slurm.dry_run prints its script."""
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
        sys.exit(_run_locally(submission))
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
    """Raise for any mistake that would stop the job, and return the run's spec.

    `origin` describes the weights of `init` if an earlier job has yet to train them.
    """
    if not (slurm.local or slurm.dry_run or shutil.which("sbatch")):
        raise UserError("There is no sbatch here. Submit from a login node, or use --slurm.local.")
    if not str(run.path).isprintable() or set(str(run.path)) & set("%\\"):
        raise UserError(
            f"Slurm can't log to {str(run.path)!r}. Give --output no %, backslash or line break."
        )
    if (asked := slurm.gpus_in_options) and asked != slurm.gpus_per_node:
        raise UserError(
            f"slurm.options ask for {asked} GPUs on each node, but slurm.gpus_per_node is "
            f"{slurm.gpus_per_node}. Each GPU needs a rank, so set that to {asked}."
        )
    spec = make_spec(config, slurm.nodes * slurm.ranks_per_node, slurm.gpus_per_node > 0, origin)
    run.refuse_foreign_files()
    check_resumable(run, spec)
    spec.check_data()
    return spec


def last_step_of(run: RunFolder, spec: RunSpec) -> int:
    """Return the step at which the run will end, allowing for a checkpoint that it resumes from."""
    newest = starting_checkpoint(str(run.path))
    return final_step(Start.at(newest, spec, is_own=True) if newest else Start(), spec)


def submit_group(folder: Path, roots: list[Member]) -> None:
    """Queue `roots`, which queue their followers in turn. Skip runs that are finished or queued."""
    members = [member for root in roots for member in root.with_followers()]
    if len({(member.slurm.local, member.slurm.dry_run) for member in members}) > 1:
        raise UserError(
            "slurm.local and slurm.dry_run apply to all runs. Give them before the first --then."
        )
    if RunFolder(folder).lock.exists() or Submission.latest_queued(RunFolder(folder)):
        raise UserError(f"{folder} holds a single run. Change --output.")
    for member in members[1:]:
        _refuse_shared_tracker_id(member.config)
    due = [member for root in roots for member in _ready_to_queue(root)]
    if roots[0].slurm.dry_run:
        for root in due:
            for member in root.with_followers():
                print(sbatch_script(Submission(member.run.slurm / "NEW"), member.slurm))
        return

    RunFolder.create(str(folder))
    earlier = Group.of(folder) or Group(runs={})
    Group(runs=earlier.runs | {m.run.path.name: m.swept for m in members}).write(folder / GROUP)
    if not due:
        return
    code = freeze_code(fresh_folder(RunFolder(folder).slurm) / "code")
    submissions = [_create_submission(member, code) for member in due]
    if roots[0].slurm.local:
        _run_all_locally(submissions)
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


def _refuse_shared_tracker_id(config: Config) -> None:
    for sink in chosen(config, "log.sinks").values():
        if issubclass(sink, Tracker) and os.environ.get(sink.run_variable):
            raise UserError(f"{sink.run_variable} would give all these runs one id. Unset it.")


def _ready_to_queue(member: Member) -> Iterator[Member]:
    """Yield the runs, among `member` and its followers, that can be queued at once."""
    name = member.run.path.name
    if job := _live_job(member.run):
        log.info("%s for %s. It is left as it is, with all that follows it.", job, name)
    elif member.is_finished:
        log.info("%s has finished.", name)
        for follower in member.followers:
            yield from _ready_to_queue(follower)
    else:
        refuse_if_held(member.run.lock)
        for follower in member.followers:
            if newest_step(follower.run.checkpoints) or _live_job(follower.run):
                raise UserError(
                    f"{follower.run.path} has already started from earlier weights of {name}, "
                    "which would be trained further. Move it away, or change --output."
                )
        yield member


def _create_submission(member: Member, code: Path) -> Submission:
    run = RunFolder.create(str(member.run.path))
    submission = Submission.create(run, member.config, member.slurm, code)
    submission.record_followers(
        [_create_submission(follower, code) for follower in member.followers]
    )
    return submission


def _live_job(run: RunFolder) -> str | None:
    """Return "Job N is already STATE" if Slurm still has a job for this run."""
    earlier = Submission.latest_queued(run)
    state = earlier.state_in_queue() if earlier else None
    return f"Job {earlier.job_id} is already {state}" if earlier and state else None


def _run_all_locally(submissions: list[Submission]) -> None:
    """Run the submissions one after another. A failed run holds up only its own followers."""
    failed, waiting = [], submissions[::-1]
    while waiting:
        submission = waiting.pop()
        _run_locally(submission)
        ending = submission.report.ending if submission.report else "failed"
        if ending == "interrupted":
            return
        if ending == "finished":
            waiting += reversed(submission.followers)
        elif ending == "failed":
            failed.append(submission.run.path.name)
    if failed:
        raise Failure(f"These runs failed: {', '.join(failed)}.")


def _run_locally(submission: Submission) -> int:
    """Run the job's ranks here, pass stop signals on to them, and return their exit status.

    torchrun would open ports to the network, and submitit's ranks would outlive a dead one.
    """
    count = str(submission.job.slurm.ranks_per_node)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    path = os.pathsep.join(filter(None, [str(submission.code), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    env |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    ranks = [
        subprocess.Popen(
            [*PYTHON, "-u", "-m", "vitscale.cluster.job", str(submission.path)],
            env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            preexec_fn=partial(die_with, os.getpid()),
            process_group=0,  # Otherwise Ctrl-C would reach a rank twice, and it wouldn't save.
        )
        for rank in range(int(count))
    ]

    def pass_on(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        return wait_for_ranks(ranks)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
