"""Run the first tutorial as it is written, on scikit-learn's handwritten digits."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers
from sklearn.datasets import load_digits

from tests.support.commands import rows_of
from tests.support.processes import REPOSITORY, TOOLS
from tests.support.shards import encode, write_files


@pytest.mark.slow
@pytest.mark.xdist_group("hub")
@pytest.mark.timeout(900)
def test_from_a_folder_to_a_report_and_an_exported_model(tmp_path):
    digits = load_digits()
    for name, label, count in ("zero", 0, 24), ("one", 1, 12), ("four", 4, 6):
        images = np.uint8(15 * digits.images[digits.target == label])
        for split, own in ("train", images[:count]), ("val", images[-4:]):
            files = {f"{n}.png": encode(image) for n, image in enumerate(own)}
            write_files(tmp_path / "photos" / split / name, files)
    shutil.copy(tmp_path / "photos/val/zero/0.png", tmp_path / "photos/train/zero/copy.png")
    tutorial = (REPOSITORY / "docs" / "start" / "first-classifier.md").read_text()
    blocks = re.findall(r"(?s)```sh\n(.*?)```", tutorial)
    env = os.environ | {"PATH": f"{TOOLS}:{os.environ['PATH']}"}
    subprocess.run(["bash", "-ec", "".join(blocks)], cwd=tmp_path, env=env, check=True)

    assert len(rows_of(tmp_path / "labels" / "labels.csv")) == 43
    assert "zero/copy.png" not in (tmp_path / "copies" / "keep.txt").read_text()
    assert (tmp_path / "runs" / "clean" / "checkpoints" / "frozen.safetensors").exists()
    serving = (REPOSITORY / "docs" / "guides" / "serving.md").read_text()
    shutil.copy(tmp_path / "photos" / "val" / "one" / "0.png", tmp_path / "photo.jpg")
    words = sys.executable, "-c", re.search(r"(?s)```python\n(.*?)```", serving)[1]
    assert subprocess.check_output(words, cwd=tmp_path, text=True) == "one\n"

    rows = rows_of(tmp_path / "predictions.csv")
    assert sum(row["label"] == row["class_1"] for row in rows) >= 10
    assert "The worst mistakes" in (tmp_path / "report.html").read_text()
    classify = transformers.pipeline("image-classification", str(tmp_path / "classifier"))
    theirs = [classify(str(tmp_path / row["path"]))[0] for row in rows]
    assert [each["label"] for each in theirs] == [row["class_1"] for row in rows]
    ours = [float(row["probability_1"]) for row in rows]
    assert [each["score"] for each in theirs] == pytest.approx(ours, abs=1e-3)
