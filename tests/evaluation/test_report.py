import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
from PIL import Image

from tests.support.commands import call, evaluate
from tests.support.models import WHOLE, save_small_model
from tests.support.ranks import run_ranks
from tests.support.shards import write_noise


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.pictures = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "img":
            content = base64.b64decode(dict(attributes)["src"].partition("base64,")[2])
            self.pictures.append(Image.open(io.BytesIO(content)))

    def handle_data(self, text):
        self.texts.append(text)


def test_at_a_thousand_classes_it_stays_short_and_names_stay_text(tmp_path):
    names = [f"<script>{n}&amp;" for n in range(1000)]
    model = save_small_model(tmp_path / "model", names, WHOLE, image_size=16, num_classes=1000)
    files = [f"{name}/<i>{n}.png" for n, name in enumerate(names)]
    confidences, guesses = model(write_noise(tmp_path / "photos", files)).softmax(1).max(1)
    flags = "--init", tmp_path / "model", "--data.val", tmp_path / "photos"
    evaluate(1, *flags, "--report", path := tmp_path / "report.html")

    page, wrong = Page(path), np.flatnonzero(guesses.numpy() != np.arange(1000))
    assert not {"script", "i"} & set(page.tags)
    assert set(names) <= set(page.texts)
    assert re.sub("(?s)<details>.*</details>", "", path.read_text()).count("<tr>") < 120
    assert path.stat().st_size < 2**20
    matrix, *mistakes = page.pictures
    assert np.asarray(matrix).argmin(axis=1).tolist() == guesses.tolist()
    worst = sorted(wrong, key=lambda n: -confidences[n])[: len(mistakes)]
    assert [text for text in page.texts if text.endswith(".png")] == [files[n] for n in worst]


def test_it_never_replaces_a_page_of_the_users(tmp_path):
    save_small_model(tmp_path / "model")
    write_noise(tmp_path / "photos", ["a/0.png"])
    (page := tmp_path / "index.html").write_text("<!doctype html>mine")
    flags = "--init", tmp_path / "model", "--data.val", tmp_path / "photos", "--report", page
    assert run_ranks(1, call, "evaluate", *flags)[0].status == 2
    assert page.read_text() == "<!doctype html>mine"
