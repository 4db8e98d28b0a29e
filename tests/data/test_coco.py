"""COCO's polygons and run lengths, against pycocotools."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as reference

from tests.support.commands import succeed
from tests.support.masks import as_val, learned, loaded, photo, settled
from tests.support.shards import write_files
from vitscale.data.labels.outlines import paint
from vitscale.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

SIZES = st.tuples(st.integers(1, 60), st.integers(1, 60))


def of_polygons(polygons, size=(16, 24)):
    return reference.decode(reference.merge(reference.frPyObjects(polygons, *size)))


@settings(max_examples=300)
@given(SIZES, st.integers(0, 2**32), st.sampled_from([0, 1, 2, 9]))
def test_polygons_are_filled_as_pycocotools_does(size, seed, decimals):
    rng = np.random.default_rng(seed)
    corners = rng.integers(3, 9, rng.integers(1, 4))
    polygons = [rng.uniform(-9, max(size) + 9, 2 * n).round(decimals).tolist() for n in corners]
    assert (paint([(1, polygons)], size) == of_polygons(polygons, size)).all()


@given(SIZES, st.integers(0, 2**32), st.sampled_from([0, 0.01, 0.5, 0.99, 1]))
def test_packed_run_lengths_are_read_as_pycocotools_writes_them(size, seed, density):
    mask = (np.random.default_rng(seed).random(size) < density).astype(np.uint8)
    counts = reference.encode(np.asfortranarray(mask))["counts"].decode()
    assert (paint([(1, {"size": list(size), "counts": counts})], size) == mask).all()


LARGE, SMALL = [[1, 1, 20.5, 2, 18, 15, 2, 13]], [[5, 5, 10, 5, 8, 11]]
CROWD = {"size": [16, 24], "counts": [20, 100, 264]}


def write_coco(folder, objects, categories, changes=None, name="coco.json"):
    """Each object is its image, its category and its outline."""
    images = [{"id": 9 + n, "file_name": f"{n}.jpg", "height": 16, "width": 24} for n in range(3)]
    annotations = [
        {"image_id": 9 + n, "category_id": c, "segmentation": s, "iscrowd": type(s) is dict}
        for n, c, s in objects
    ]
    listed = [{"id": n, "name": text, "supercategory": "all"} for n, text in categories.items()]
    content = {"images": images, "annotations": annotations, "categories": listed}
    content |= changes or {}
    write_files(
        folder, {f"images/{n}.jpg": photo(n) for n in range(3)} | {name: json.dumps(content)}
    )
    return {"data.train": str(folder / "images"), "data.labels": str(folder / name)}


@pytest.mark.parametrize(
    ("categories", "ids"),
    [
        ({1: "cat", 2: "dog"}, (0, 1, 2)),
        ({17: "cat", 255: "dog"}, (0, 17, 255)),
        ({17: "cat", 900: "dog"}, (0, 17, 900)),
        ({0: "cat", 1: "dog"}, (0, 1, 2)),
        ({0: "all", 1: "cat", 2: "dog"}, (0, 1, 2)),
        ({0: "_background_", 1: "cat", 2: "dog"}, (0, 1, 2)),
    ],
)
def test_small_objects_lie_on_top_and_crowds_are_their_class(categories, ids, tmp_path):
    *_, cat, dog = categories
    flags = write_coco(tmp_path, [(0, cat, SMALL), (0, dog, LARGE), (1, dog, CROWD)], categories)
    first = np.where(of_polygons(SMALL), 1, 2 * of_polygons(LARGE))
    second = 2 * reference.decode(reference.frPyObjects(CROWD, 16, 24))
    assert learned(flags) == (ids, [mask.tolist() for mask in (first, second, 0 * first)])
    assert settled(flags)[1].class_names == ["background", "cat", "dog"]


def test_categories_are_matched_by_name_and_survive_packing(tmp_path):
    flags = write_coco(tmp_path / "a", [(0, 1, SMALL), (1, 2, LARGE)], {1: "cat", 2: "dog"})
    val = write_coco(tmp_path / "b", [(0, 1, SMALL)], {1: "dog", 5: "emu"})
    succeed("pack", val["data.train"], tmp_path / "out", "--data.labels", val["data.labels"])
    for paths in list(val.values()), [str(tmp_path / "out")]:
        config, _, samples = settled(
            flags | dict(zip(["data.val", "data.val_labels"], paths, strict=False))
        )
        assert (sum(loaded(config, samples)) == 2 * of_polygons(SMALL)).all()

    chosen = flags | {"data.classes": str(write_files(tmp_path, {"list": "dog"}) / "list")}
    with pytest.raises(UserError, match=r"0\.jpg in .* has the value 1"):
        settled(chosen)
    ids, masks = learned(chosen | {"data.ignore_index": "unlisted"})
    assert (ids, masks[:2]) == (
        (0, 2),
        [(2 * of_polygons(SMALL)).tolist(), of_polygons(LARGE).tolist()],
    )


def test_another_category_with_the_same_id_is_not_taken_for_a_renamed_one(tmp_path):
    flags = write_coco(tmp_path / "a", [(0, 1, SMALL), (1, 2, LARGE)], {1: "cat", 2: "dog"})
    other = write_coco(tmp_path / "b", [(0, 2, SMALL)], {1: "cat", 2: "emu"})
    with pytest.raises(UserError, match=r"b/coco\.json has the value 2"):
        settled(flags | as_val(other))
    write_files(tmp_path, {"list": "background\ncat\nhound"})
    same = write_coco(tmp_path / "c", [(0, 1, SMALL)], {1: "dog", 2: "cat"})
    config, _, val = settled(flags | as_val(same) | {"data.classes": str(tmp_path / "list")})
    assert (sum(loaded(config, val)) == 2 * of_polygons(SMALL)).all()


def test_overlapping_parts_count_once_towards_an_objects_size():
    expected = np.where(of_polygons(SMALL), 2, of_polygons(LARGE))
    assert (paint([(2, SMALL * 99), (1, LARGE)], (16, 24)) == expected).all()


def test_too_many_huge_objects_are_refused():
    everything = {"size": [10_000, 10_000], "counts": [0, 10**8]}
    with pytest.raises(ValueError, match="span over"):
        paint([(1, everything)] * 1000, (10_000, 10_000))


@pytest.mark.parametrize(
    ("outline", "changes", "message"),
    [
        ([], {}, r"0\.jpg in .* has an object with no polygon"),
        ([[]], {}, "has an object with no polygon"),
        (SMALL, {"images": [{"id": 9, "file_name": "-" * 10**5}]}, "name is over the limit"),
        ([[1, 2, 3, 4, 5, 6, 7]], {}, "no list of pairs"),
        ([[0, 0, 9e6, 0, 0, 9e6]], {}, "pixels long"),
        ({"size": [24, 16], "counts": [384]}, {}, "its RLE has the size"),
        ({"size": [16, 24], "counts": [1, 2]}, {}, "don't add up"),
        (SMALL, {"categories": []}, "category_id 1, which is not listed"),
        (SMALL, {"annotations": []}, "has no annotations"),
        (SMALL, {"annotations": [{"segments_info": []}]}, "panoptic"),
        (SMALL, {"images": [{"id": 9, "file_name": "C:\\x\\0.jpg"}]}, r"^1\.jpg in .* has no mask"),
        (SMALL, {"images": [{"id": 9}]}, "the key 'file_name' is missing"),
    ],
)
def test_faulty_annotations_are_refused(outline, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        settled(write_coco(tmp_path, [(0, 1, outline)], {1: "cat"}, changes))
