"""Time and memory of a few real steps of a large model, from JPEG shards, in ZeRO-2 and ZeRO-3."""

import argparse
import tempfile
from pathlib import Path

from harness import pack_noise_jpegs, pretrain, read_metrics, record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="H/14")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--micro_batch_size", type=int, default=1)
    options = parser.parse_args()
    batch = options.ranks * options.micro_batch_size

    results = []
    with tempfile.TemporaryDirectory() as temporary:
        shards = pack_noise_jpegs(Path(temporary), 8 * batch)
        for ds_config in "zero2", "zero3":
            folder = Path(temporary, ds_config)
            pretrain(
                options.ranks,
                *("--ds_config", ds_config, "--data.train", shards, "--output", folder),
                *("--model.name", options.model, "--model.num_classes", 1000),
                *("--model.recompute", "full", "--train.batch_size", batch),
                *("--train.duration", 4, "--optim.lr", 1e-5, "--log.every", 1),
            )
            steps = read_metrics(folder, "loss")
            measured = {
                "losses": [step["loss"] for step in steps],
                "step_seconds": [round(batch / step["images_per_s"], 2) for step in steps],
                "peak_memory_gib": round(steps[-1]["peak_memory_gib"], 2),
            }
            results.append({**vars(options), "ds_config": ds_config, **measured})
    record("large_model", results)


if __name__ == "__main__":
    main()
