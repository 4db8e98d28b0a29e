import json

import pytest
import torch

from tests.support.commands import call, refusal, succeed
from tests.support.models import save_small_model
from tests.support.shards import flat_png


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
    assert "holds no images" in refusal("predict", tmp_path, tmp_path)
