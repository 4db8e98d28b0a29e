import json

import pytest
import torch

from tests.support.commands import call, refusal, rows_of, succeed
from tests.support.models import WHOLE, save_small_model
from tests.support.ranks import run_ranks
from tests.support.shards import flat_png, write_noise
from vitscale.data.sets.pack import pack


def test_files_and_folders_give_a_line_each_and_a_bad_one_hides_none(tmp_path):
    model, folder = save_small_model(tmp_path / "model"), tmp_path / "my photos"
    (folder / "inner").mkdir(parents=True)
    files = {"b.PNG": flat_png(255), "inner/a.png": flat_png(0), "cut.png": flat_png()[:40]}
    for name, content in (files | {"notes.txt": b"", "._b.PNG": b""}).items():
        (folder / name).write_bytes(content)

    status, out, err = call("predict", tmp_path, folder, folder / "b.PNG", "--json", "--top", 2)
    lines = list(map(json.loads, out.splitlines()))
    names = ["b.PNG", "cut.png", "inner/a.png", "b.PNG"]
    assert [line["path"] for line in lines] == [str(folder / name) for name in names]
    assert (status, "cut.png" in err, lines[1]["top"]) == (2, True, [])
    for line, grey in (lines[0], 1.0), (lines[2], -1.0):
        best = model(torch.full((1, 3, 20, 20), grey))[0].softmax(0).topk(2)
        assert line["top"] == [
            {"index": n, "label": "abcde"[n], "probability": pytest.approx(p, abs=1e-5)}
            for p, n in zip(*(each.tolist() for each in best), strict=True)
        ]
    assert succeed("predict", tmp_path, folder / "b.PNG").startswith(
        f"{folder / 'b.PNG'}: {lines[0]['top'][0]['label']} "
    )


def test_what_is_missing_is_named(tmp_path):
    save_small_model(tmp_path / "model")
    assert "absent.jpg" in refusal("predict", tmp_path, tmp_path / "absent.jpg")
    assert "No images" in refusal("predict", tmp_path, tmp_path)


def test_on_two_ranks_packed_shards_give_a_csv_row_for_each_original_path(tmp_path):
    model, names = (
        save_small_model(tmp_path / "model", image_size=16, data=WHOLE),
        [f"{'=b'[n % 2]}/x, {n}.png" for n in range(11)],
    )
    probabilities, best = model(write_noise(tmp_path / "photos", names)).softmax(1).max(1)
    pack(tmp_path / "photos", tmp_path / "shards", 3, workers=1)
    flags = "--output", tmp_path / "each.csv", "--train.micro_batch_size", 2, "--data.workers", 0
    results = run_ranks(2, call, "predict", tmp_path / "model", tmp_path / "shards", *flags)
    assert [result.status for result in results] == [0, 0], results
    rows = sorted(rows_of(tmp_path / "each.csv"), key=lambda r: names.index(r["path"].lstrip("'")))
    assert [row["path"] for row in rows] == [name.replace("=", "'=") for name in names]
    assert [row["label"] for row in rows] == [("'=", "b")[n % 2] for n in range(11)]
    assert [row["class_1"] for row in rows] == ["abcde"[n] for n in best]
    found = [float(row["probability_1"]) for row in rows]
    assert found == pytest.approx(probabilities.tolist(), abs=1e-5)
