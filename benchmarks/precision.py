"""Whether the options that trade precision still converge: Fashion-MNIST on two CPU ranks."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

from cases import fashion_mnist
from harness import as_flags, pretrain, read_metrics, record

_AUTOCAST = {"torch_autocast": {"enabled": True}, "zero_optimization": {"stage": 2}}
_CASES = {
    "fp32": ({"zero_optimization": {"stage": 2}}, {}),
    "bf16 autocast": (_AUTOCAST, {}),
    "bf16 reduction": (_AUTOCAST | {"communication_data_type": "bf16"}, {}),
    "FP8": (_AUTOCAST, {"train.fp8": True}),
}
_SETTINGS = {
    "recipe": "fashion_mnist",
    "train.duration": 400,
    "train.warmup": 40,
    "train.batch_size": 64,
    "model.layer_scale": 0.1,
    "eval.every": None,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    fashion_mnist.add_source_flag(parser)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    results = {}
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        fashion_mnist.pack(options.source, "train", work / "train", 25_600)
        fashion_mnist.pack(options.source, "t10k", work / "val", 5_000)
        for name, (ds_config, flags) in _CASES.items():
            (work / "ds.json").write_text(json.dumps(ds_config))
            scores = []
            for seed in range(options.seeds):
                output = work / f"{name}-{seed}"
                paths = {"data.train": work / "train", "data.val": work / "val", "output": output}
                run = {"ds_config": work / "ds.json", "train.seed": seed}
                pretrain(2, *as_flags(_SETTINGS | flags | paths | run))
                scores += read_metrics(output, "val_top1")[-1:]
            results[name] = {
                metric: [round(score[metric], 4) for score in scores]
                for metric in ("val_top1", "val_loss")
            }
            results[name]["mean_top1"] = round(statistics.mean(results[name]["val_top1"]), 2)
    record("precision", results)


if __name__ == "__main__":
    main()
