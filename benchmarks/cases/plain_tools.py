"""What a user would write without `vitscale pack`, `embed` and `knn`.

Run it as `plain_tools.py FUNCTION ARGUMENT...`. Each function imports only what it needs.
"""

import random
import sys
from collections.abc import Iterable
from pathlib import Path


def _write_shards(samples: Iterable[tuple[bytes, int]], dest: str) -> None:
    from webdataset import ShardWriter

    Path(dest).mkdir()
    with ShardWriter(f"{dest}/%06d.tar", maxcount=2000, verbose=0) as writer:
        for number, (image, label) in enumerate(samples):
            writer.write({"__key__": f"{number:09d}", "jpg": image, "cls": label})


def pack_folder(source: str, dest: str) -> None:
    from torchvision.datasets import ImageFolder

    samples = ImageFolder(source).samples
    random.shuffle(samples)
    _write_shards(((Path(path).read_bytes(), label) for path, label in samples), dest)


def pack_parquet(source: str, dest: str) -> None:
    import pyarrow.parquet as pq

    table = pq.read_table(source)
    order = random.sample(range(len(table)), len(table))
    images, labels = table["image"], table["label"].to_pylist()
    _write_shards(((images[n]["bytes"].as_py(), labels[n]) for n in order), dest)


def embed(folder: str, source: str, output: str) -> None:
    import timm
    import torch
    from safetensors.torch import save_file
    from torchvision.datasets import ImageFolder

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    images = ImageFolder(
        source, timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    )
    with torch.no_grad():
        parts = [
            model(batch) for batch, _ in torch.utils.data.DataLoader(images, 64, num_workers=1)
        ]
    save_file({"features": torch.cat(parts), "labels": torch.tensor(images.targets)}, output)


def knn(train: str, val: str) -> None:
    import numpy as np
    from safetensors.numpy import load_file
    from sklearn.neighbors import KNeighborsClassifier

    bank, queries = load_file(train), load_file(val)
    voters = KNeighborsClassifier(20, weights=lambda d: np.exp((1 - d) / 0.07), metric="cosine")
    voters.fit(bank["features"], bank["labels"])
    print(f"top-1 {voters.score(queries['features'], queries['labels']):.2%}")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
