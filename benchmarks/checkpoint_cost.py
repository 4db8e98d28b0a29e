"""What saving, stopping and resuming cost, and that resuming late costs no more than early."""

import argparse
import json
import re
import shutil
import tempfile
import time
from pathlib import Path

import psutil
from harness import pack_noise_jpegs, read_metrics, record, start_ranks, wait_while_running

from vitscale.weights.checkpoint import Header

RANKS = 2
SAVED = r"Saved .* in ([\d.]+) s, of which copying held training up for ([\d.]+) s"


def private_gib(rank: psutil.Process) -> float:
    memory = rank.memory_info()
    return (memory.rss - memory.shared) / 2**30


def save_stop_and_resume(model: str, ds_config: str, shards: Path, work: Path) -> dict[str, object]:
    folder, log = work / "run", work / "log"
    flags = (
        *("--model.name", model, "--model.num_classes", 1000, "--optim.ema", 0.9999),
        *("--ds_config", ds_config, "--data.train", shards, "--output", folder),
        *("--train.batch_size", RANKS, "--train.duration", 100, "--log.every", 1),
        *("--checkpoint.every", 3, "--checkpoint.keep", 1),
    )
    job = start_ranks(RANKS, log, *flags)

    def peak_gib_until(text: str) -> float:
        seen = [0.0]

        def sample() -> bool:
            seen.extend(map(private_gib, job.children()))
            time.sleep(0.1)
            return text in log.read_text()

        wait_while_running(job, sample)
        return max(seen)

    peak_gib_until("step 1/")
    training_gib, saving_gib = peak_gib_until("step 3/"), peak_gib_until("Saved")
    # A step has just ended, so the signal waits for a whole one: the worst case.
    signalled = time.perf_counter()
    job.children()[-1].terminate()
    wait_while_running(job, lambda: "Stopped after" in log.read_text())
    stop_seconds = time.perf_counter() - signalled
    job.wait()
    (_, stall_seconds), (save_seconds, _) = re.findall(SAVED, log.read_text())
    size = sum(path.stat().st_size for path in folder.glob("checkpoints/step-*/*"))
    step_seconds = RANKS / read_metrics(folder, "loss")[2]["images_per_s"]

    start_ranks(RANKS, log, *flags, "--train.stop_at", 1).wait()
    (resume_seconds,) = re.findall(r"Resumed from .* in ([\d.]+) s", log.read_text())
    shutil.rmtree(folder)
    return {
        "model": model,
        "ds_config": ds_config,
        "checkpoint_gib": round(size / 2**30, 2),
        "step_seconds": round(step_seconds, 1),
        "stall_seconds": float(stall_seconds),
        "save_seconds": float(save_seconds),
        "signal_to_saved_seconds": round(stop_seconds, 1),
        "resume_seconds": float(resume_seconds),
        "training_peak_gib": round(training_gib, 2),
        "saving_peak_gib": round(saving_gib, 2),
    }


def seconds_to_resume_at(step: int, work: Path) -> float:
    """From launch to the end of the next step, for the demo with its folder aged to `step`."""
    folder, log = work / "aged", work / "log"
    flags = "--output", folder, "--train.duration", 2_000_000, "--log.every", 1
    start_ranks(RANKS, log, *flags, "--train.stop_at", 1).wait()
    (first,) = folder.glob("checkpoints/step-*")
    header = Header.read(first / "checkpoint.json").model_copy(update={"step": step})
    header.write(first.rename(first.with_name(f"step-{step:08d}")) / "checkpoint.json")
    (line,) = read_metrics(folder, "loss")
    with (folder / "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(line | {"step": s + 1}) + "\n" for s in range(step))

    launched = time.perf_counter()
    job = start_ranks(RANKS, log, *flags, "--train.stop_at", step + 1)
    wait_while_running(job, lambda: f"step {step + 1}/" in log.read_text())
    seconds = time.perf_counter() - launched
    job.wait()
    shutil.rmtree(folder)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="L/16")
    parser.add_argument("--scratch", help="A folder on the storage to measure.")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=options.scratch) as temporary:
        work = Path(temporary)
        shards = pack_noise_jpegs(work, 32)
        costs = [save_stop_and_resume(options.model, ds, shards, work) for ds in ("zero2", "zero3")]
        resumes: dict[int, list[float]] = {10: [], 1_000_000: []}
        for step in 3 * list(resumes):
            resumes[step].append(round(seconds_to_resume_at(step, work), 2))
    record("checkpoint_cost", {"ranks": RANKS, "costs": costs, "launch_to_step_seconds": resumes})


if __name__ == "__main__":
    main()
