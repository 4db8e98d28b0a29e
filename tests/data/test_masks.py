"""Masks in the formats that people have: their values, their classes, and what is refused."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps

from tests.support.masks import (
    as_val,
    blocks,
    grey,
    learned,
    loaded,
    photo,
    settled,
    with_palette,
    write_set,
)
from tests.support.shards import encode, write_files
from vitscale.data.io.paths import LocalPath
from vitscale.data.labels.legend_tables import read_legend
from vitscale.data.labels.legends import Legend
from vitscale.data.labels.masks import Mask
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.errors import UserError

THREE = [blocks([0, 1, 2], seed) for seed in range(3)]
TWO = [blocks([0, 1], seed) for seed in range(3)]
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 64]], np.uint8)


def u8(*channels):
    return np.dstack(np.broadcast_arrays(*channels)).astype(np.uint8)


def as_npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def lists(masks):
    return [mask.tolist() for mask in masks]


def table(folder, text, name="classes.txt"):
    return {"data.classes": str(write_files(folder, {name: text}) / name)}


def refused(flags):
    with pytest.raises(UserError) as error:
        settled(flags)
    return str(error.value)


FORMATS = {
    "grey": (THREE, grey, "png", (0, 1, 2)),
    "gaps": (THREE, lambda m: grey(np.array([3, 7, 40])[m]), "png", (3, 7, 40)),
    "palette": (THREE, lambda m: with_palette(m, COLOURS), "png", (0, 1, 2)),
    "16 bits": (THREE, lambda m: encode(m.astype(np.uint16) * 300), "png", (0, 300, 600)),
    "255 in 16 bits": (THREE, lambda m: encode(m.astype(np.uint16) + 254), "png", (254, 255, 256)),
    "big-endian": (THREE, lambda m: encode((300 * m).astype(">u2"), "TIFF"), "tif", (0, 300, 600)),
    "floats": (THREE, lambda m: encode(m.astype(np.float32), "TIFF"), "tif", (0, 1, 2)),
    "numpy": (THREE, as_npy, "npy", (0, 1, 2)),
    "equal channels": (THREE, lambda m: encode(u8(m, m, m)), "png", (0, 1, 2)),
    "opaque": (THREE, lambda m: encode(u8(m, m, m, 255)), "png", (0, 1, 2)),
    "unset alpha": (THREE, lambda m: encode(u8(m, m, m, 0)), "png", (0, 1, 2)),
    "0 and 255": (TWO, lambda m: grey(255 * m), "png", (0, 255)),
    "1 bit": (TWO, lambda m: encode(m.astype(bool)), "png", (0, 255)),
    "JPEG": (TWO, lambda m: encode(u8(*[255 * m] * 3), "JPEG", quality=30), "jpg", (0, 255)),
    "black on clear": (TWO, lambda m: encode(u8(0, 0, 0, 255 * m)), "png", (0, 255)),
    "white on clear": (TWO, lambda m: encode(u8(255, 255 * m)), "png", (0, 255)),
    "red on black": (TWO, lambda m: encode(u8(200 * m, 0, 0)), "png", (0, 1)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_same_classes_with_no_flag(name, tmp_path):
    masks, write, suffix, ids = FORMATS[name]
    assert learned(write_set(tmp_path, map(write, masks), suffix)) == (ids, lists(masks))


def test_the_ringing_of_a_jpeg_is_removed(tmp_path):
    disc = np.hypot(*np.mgrid[-8:8, -11:13]) < 6
    lossy = encode(disc * np.uint8(255), "JPEG", quality=70)
    assert len(np.unique(Image.open(io.BytesIO(lossy)))) > 20
    assert learned(write_set(tmp_path, [lossy], "jpg")) == ((0, 255), lists([disc]))


@pytest.mark.parametrize(
    ("values", "flags", "ids"),
    [
        ([0, 1, 255], {}, (0, 1)),
        ([0, 1, 11], {"data.ignore_index": 11}, (0, 1)),
        ([0, 4, 9, 255], {"data.ignore_index": "0,255"}, (4, 9)),
        ([0, 128, 255], {"data.ignore_index": "none"}, (0, 128, 255)),
        ([0, 128, 255], {"model.class_ids": "128,0"}, (128, 0)),
        ([0, 128, 255], {"model.num_classes": 3}, (0, 128, 255)),
        ([0, 2, 255], {"model.num_classes": 4}, (0, 1, 2, 3)),
        ([0, 255], {"model.num_classes": 2}, (0, 255)),
        ([1, 2, 3], {"model.num_classes": 3}, (1, 2, 3)),
        ([1, 2, 9], {"model.class_ids": "1,2", "data.ignore_index": "unlisted"}, (1, 2)),
        ([0, 1, 150], {"data.mask_format": "ade20k"}, tuple(range(1, 151))),
        ([0, 255, 299], {"model.num_classes": 300}, tuple(range(300))),
    ],
)
def test_a_class_is_its_place_among_the_ids_and_the_rest_is_ignored(values, flags, ids, tmp_path):
    mask = blocks(values)
    written = encode(mask.astype(np.min_scalar_type(mask.max())))
    expected = np.vectorize(lambda v: ids.index(v) if v in ids else len(ids))(mask)
    assert learned(write_set(tmp_path, [written]) | flags) == (ids, lists([expected]))


@given(st.integers(2, 400), st.sampled_from([256, 60_000]), st.integers(0, 2**32))
def test_decoding_is_a_lookup_of_each_pixel(classes, limit, seed):
    rng = np.random.default_rng(seed)
    *ids, ignored = rng.choice(limit, min(classes + 1, limit), replace=False).tolist()
    numbers = rng.integers(len(ids) + 1, size=(9, 7))
    written = encode(np.array([*ids, ignored], np.min_scalar_type(limit - 1))[numbers])
    decoded = np.array(
        Mask(len(ids), legend=Legend(tuple(ids), ignored=(ignored,))).decode(written)
    )
    assert decoded.dtype == (np.uint8 if len(ids) < 256 else np.int32)
    assert decoded.tolist() == numbers.tolist()


def soft(mask):
    return encode(Image.fromarray(np.uint8(255 * mask)).filter(ImageFilter.GaussianBlur(1)))


GOOD = grey(THREE[0])
REFUSALS = [
    ([GOOD, grey(THREE[1][:8])], {}, "1.png has 24x8 pixels, but its image has 24x16"),
    ([GOOD, b"text"], {}, "1.png can't be decoded"),
    ([GOOD, GOOD[:-30]], {}, "1.png can't be decoded"),
    ([GOOD, grey(THREE[1] * 4)], {"model.num_classes": 3}, "1.png has the value 4, but the"),
    ([grey(blocks([0, 128, 255]))], {}, "--data.ignore_index none"),
    ([grey(TWO[0]), grey(255 * TWO[1])], {}, "1.png has only 0 and 255"),
    ([grey(TWO[0]), grey(255 * TWO[1]), grey(blocks([255]))], {}, "1.png has only 0 and 255"),
    ([GOOD, encode(u8(*[255 * TWO[0]] * 3), "JPEG")], {}, "1.png is a JPEG, which is read as"),
    ([encode(u8(*[120 * THREE[0]] * 3), "JPEG")], {}, "0.png is a JPEG with more than black"),
    ([encode(u8(*[THREE[0]] * 3), "JPEG")], {}, "0.png is a JPEG, which is read as"),
    ([soft(TWO[0])], {}, "--data.mask_format binary"),
    ([soft(TWO[0])], {"model.num_classes": 2}, "--data.mask_format binary"),
    ([grey(blocks([4, 255]))], {}, "show one class"),
    ([encode(COLOURS[THREE[0]])], {}, "Give a table as --data.classes"),
    ([encode(np.int32(THREE[0] - 1), "TIFF")], {}, "--data.ignore_index -1"),
    ([encode(np.float32(THREE[0] / 4), "TIFF")], {}, "can't be a class's id"),
    ([as_npy(np.array([{}]))], {}, "0.png can't be decoded"),
    ([as_npy(THREE[0]).replace(b"(16, 24), }" + b" " * 12, b"(99999999, 99999999), }")], {}, "fit"),
    ([with_palette(THREE[0], [[0] * 3, [1] * 3, [255] * 3])], {}, "the id 2 the colour ffffff"),
    ([grey(blocks([0, 8, 255]))], {"data.mask_format": "cityscapes"}, "training ids"),
    ([GOOD], {"model.class_ids": "0,1,1"}, "an id twice"),
    ([GOOD], {"model.class_ids": "0,1,2", "model.num_classes": 4}, "Leave it unset"),
]


@pytest.mark.parametrize(("masks", "flags", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_masks_that_would_give_a_wrong_result_are_refused(masks, flags, message, tmp_path):
    assert message in refused(write_set(tmp_path, masks) | flags)


def test_binary_mends_soft_edges_and_mixed_scales(tmp_path):
    stripes = np.tile(np.arange(24) // 12, (16, 1))
    flags = write_set(tmp_path, [soft(stripes), grey(TWO[0]), grey(255 * TWO[1])])
    assert learned(flags | {"data.mask_format": "binary"})[1] == lists([stripes, *TWO[:2]])


def test_binary_finds_an_object_of_any_bright_colour(tmp_path):
    flags = write_set(tmp_path, [encode(u8(255 * TWO[0], 0, 0)), encode(u8(0, 0, 255 * TWO[1]))])
    assert learned(flags | {"data.mask_format": "binary"})[1] == lists(TWO[:2])


def test_grey_ids_that_a_tool_has_moved_into_a_palette_are_refused(tmp_path):
    shrunk = write_set(tmp_path / "b", [with_palette(TWO[0], [[0] * 3, [2] * 3])])
    assert "the id 1 the colour 020202" in refused(write_set(tmp_path, [GOOD]) | as_val(shrunk))
    for_viewing = with_palette(THREE[0], [[255] * 3, [128] * 3, [0] * 3])
    assert learned(write_set(tmp_path / "c", [for_viewing])) == ((0, 1, 2), lists(THREE[:1]))


def test_thin_classes_are_not_taken_for_smoothed_edges(tmp_path):
    lines = np.zeros((16, 24), int)
    lines[:, 1::2] = np.arange(1, 13)
    assert learned(write_set(tmp_path, [grey(lines)])) == (tuple(range(13)), lists([lines]))


def test_the_validation_masks_are_read_with_the_training_classes(tmp_path):
    flags = write_set(tmp_path / "a", [grey(blocks([3, 7, 40]))])
    config, _, val = settled(flags | as_val(write_set(tmp_path / "b", [grey(blocks([7, 40]))])))
    assert lists(loaded(config, val)) == lists([blocks([1, 2])])
    other = as_val(write_set(tmp_path / "c", [grey(blocks([7, 8]))]))
    assert "c/masks/0.png has the value 8, but the classes' ids are 3, 7, 40" in refused(
        flags | other
    )


def test_a_validation_set_of_0_and_255_does_not_lose_its_objects(tmp_path):
    flags = write_set(tmp_path / "a", [grey(TWO[0])])
    flags |= as_val(write_set(tmp_path / "b", [grey(255 * TWO[1])]))
    assert "--data.mask_format binary" in refused(flags)
    config, _, val = settled(flags | {"data.mask_format": "binary"})
    assert lists(loaded(config, val)) == lists(TWO[1:2])


def test_cityscapes_has_its_19_classes(tmp_path):
    labels = blocks([0, 7, 9, 24, 26, 33])
    files = {"leftImg8bit/train/ulm/ulm_000001_000019_leftImg8bit.png": photo(format="PNG")}
    for kind in "labelIds", "instanceIds", "color":
        files[f"gtFine/train/ulm/ulm_000001_000019_gtFine_{kind}.png"] = grey(labels)
    write_files(tmp_path, files)
    flags = {"data.train": str(tmp_path / "leftImg8bit"), "data.labels": str(tmp_path / "gtFine")}
    assert "--data.mask_format cityscapes" in refused(flags)
    write_files(tmp_path, {"gtFine/train/ulm/ulm_000001_000019_gtFine_labelTrainIds.png": GOOD})
    config, train, _ = settled(flags | {"data.mask_format": "cityscapes"})
    assert lists(loaded(config, train)) == lists([blocks([19, 0, 19, 11, 13, 18])])
    assert [train.class_names[n] for n in (0, 11, 13, 18)] == ["road", "person", "car", "bicycle"]


# Tables and colours.

NAMES, HEX = ("sky", "side walk", "car"), ("000000", "800000", "008040")
TABLES = {
    "sky\nside walk\ncar\n": ((), ()),
    '["sky", "side walk", "car"]': ((), ()),
    "__ignore__\nsky\nside walk\ncar": ((), ()),
    "9 car\n0 sky\n\n4 side walk": ((0, 4, 9), ()),
    "sky: 0\nside walk: 4\ncar: 9": ((0, 4, 9), ()),
    "Pixel Value, Class\n0, sky\n4, side walk\n9, car": ((0, 4, 9), ()),
    "Idx\tRatio\tName\n0\t0.1\tsky\n4\t0.2\tside walk\n9\t0.3\tcar": ((0, 4, 9), ()),
    '{"id2label": {"0": "sky", "4": "side walk", "9": "car"}}': ((0, 4, 9), ()),
    '{"sky": 0, "side walk": 4, "car": 9}': ((0, 4, 9), ()),
    "\ufeffname, r, g, b\r\nsky,0,0,0\r\nside walk,128,0,0\r\ncar,0,128,64\r\n,,,": ((), HEX),
    "Our classes\nID;Label;Colour\n0;sky;#000000\n4;side walk;800000\n9;car;0,128,64": (
        (0, 4, 9),
        HEX,
    ),
    "0 0 0\tsky\n128 0 0\t\tside walk\n0 128 64 car": ((), HEX),
    "# label:color_rgb:parts:actions\nsky:0,0,0::\nside walk:128,0,0::\ncar:0,128,64::": ((), HEX),
    "sky #000000\nside walk #800000\ncar #008040": ((), HEX),
    "0 sky 0 0 0\n4 side walk 128 0 0\n9 car 0 128 64": ((0, 4, 9), HEX),
    '{"sky": [0, 0, 0], "side walk": "#800000", "car": [0, 128, 64]}': ((), HEX),
    '{"classes": [{"title": "sky", "color": "#000000"}, {"title": "side walk", "color": '
    '"#800000"}, {"title": "car", "color": "#008040"}]}': ((), HEX),
}


@pytest.mark.parametrize("text", TABLES, ids=range(len(TABLES)))
def test_tables_as_people_save_them(text, tmp_path):
    (path := tmp_path / "classes").write_text(text)
    assert read_legend(LocalPath(path)) == Legend(TABLES[text][0], NAMES, TABLES[text][1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a 0 0 0\nb 0 0 0", "two classes have the colour 000000"),
        ("1 a\n1 b", "two classes have the id 1"),
        ("a 0 0 0\nb 300 0 0", "neither like"),
        ("a 0 0 0\nb\nc 1 1 1", "'b' is not like the others"),
        ("name,id\na,1\nb,", "only some classes have their id"),
        ("name,color\na,0,0,0", "doesn't fit the titles"),
        ("\n", "lists none"),
        ("class_name\na\nb", "may be a title or a class"),
        ("code,meaning\n0,a\n1,b", "'code,meaning' is not like the others"),
        ("Our set\nIts classes\na: 0\nb: 1", "'Our set' is not like the others"),
        pytest.param("a 0 0 0\n" + "a" * 999 + " " * 999 + "b", "not like the", id="long line"),
    ],
)
def test_a_faulty_table_is_refused(text, cause, tmp_path):
    (path := tmp_path / "classes").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_legend(LocalPath(path))


def test_colours_take_the_order_of_their_table(tmp_path):
    masks = [encode(COLOURS[THREE[0]]), grey(np.zeros((16, 24))), with_palette(THREE[1], COLOURS)]
    flags = write_set(tmp_path, masks) | table(tmp_path, "car #008040\nsky #000000\nroad #800000")
    config, train, _ = settled(flags)
    assert (train.class_names, config.model.class_colours[0]) == (["car", "sky", "road"], "008040")
    expected = [(mask + 1) % 3 for mask in (THREE[0], 0 * THREE[0], THREE[1])]
    assert lists(loaded(config, train)) == lists(expected)
    assert learned(flags | {"data.ignore_index": 2}) == ((0, 1), lists(expected))

    flags |= table(tmp_path, "car #008040\nsky #000000")
    assert "0.png has the colour 800000" in refused(flags)
    assert learned(flags | {"data.ignore_index": "unlisted"})[1] == lists(expected)


def test_white_is_the_class_that_the_table_says(tmp_path):
    flags = write_set(tmp_path, [grey(255 * TWO[0])]) | table(tmp_path, "a #ffffff\nb #000000")
    assert learned(flags)[1] == lists([1 - TWO[0]])


def test_a_palette_gives_the_colours_unless_files_have_it_in_other_orders(tmp_path):
    masks = [with_palette(THREE[0], COLOURS), with_palette(2 - THREE[1], COLOURS[::-1])]
    assert settled(write_set(tmp_path / "a", masks[:1]))[0].model.class_colours == HEX
    flags = write_set(tmp_path / "b", masks)
    assert "Set --data.mask_format to ids or to colours" in refused(flags)
    assert learned(flags | {"data.mask_format": "ids"})[1] == lists([THREE[0], 2 - THREE[1]])
    by_colour = flags | table(tmp_path, "a #000000\nb #800000\nc #008040")
    assert learned(by_colour)[1] == lists(THREE[:2])
    apart = write_set(tmp_path / "a", masks[:1]) | as_val(write_set(tmp_path / "c", masks[1:]))
    assert "c/masks/0.png gives the id" in refused(apart)


@pytest.mark.parametrize(
    ("values", "text", "ignored", "ids", "names"),
    [
        ([0, 1, 2], "a b void", 2, (0, 1), "a b"),
        ([0, 1, 2], "a b", 2, (0, 1), "a b"),
        ([0, 1, 2], "void a b", 0, (1, 2), "a b"),
        ([0, 1, 2], "a b", 0, (1, 2), "a b"),
        ([0, 255], "a b", 255, (0, 255), "a b"),
        ([0, 1, 255], "0,a 1,b 255,void", 255, (0, 1), "a b"),
        ([0, 1, 255], "0,a 1,b 255,c", 255, (0, 1, 255), "a b c"),
    ],
)
def test_a_list_may_name_the_ignored_value_too(values, text, ignored, ids, names, tmp_path):
    flags = write_set(tmp_path, [grey(blocks(values))]) | table(tmp_path, text.replace(" ", "\n"))
    config, train, _ = settled(flags | {"data.ignore_index": ignored})
    assert (config.model.class_ids, train.class_names) == (ids, names.split())


# EXIF and reduced decoding.


def tagged(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return exif


def as_viewed(values, orientation):
    file = encode(values.astype(np.uint8), exif=tagged(orientation))
    return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))


@pytest.mark.parametrize("drawn_on", ["stored", "upright", "own tag"])
def test_masks_follow_exif_turns_as_the_sideways_ones_show(drawn_on, tmp_path):
    stored, tags = blocks(range(6)), range(1, 9)
    expected = [as_viewed(stored, tag) for tag in tags]
    masks = {
        "stored": [grey(stored)] * 8,
        "upright": map(grey, expected),
        "own tag": [encode(stored.astype(np.uint8), exif=tagged(tag)) for tag in tags],
    }
    flags = write_set(tmp_path, masks[drawn_on])
    write_files(tmp_path, {f"images/{tag - 1}.jpg": photo(exif=tagged(tag)) for tag in tags})
    assert learned(flags)[1] == lists(expected)


def test_a_turn_that_no_size_shows_must_be_stated(tmp_path):
    flags = write_set(tmp_path, [GOOD])
    write_files(tmp_path, {"images/0.jpg": photo(exif=tagged(3))})
    assert "0.png belongs to an image that is turned" in refused(flags)
    for drawn_on, expected in ("stored", THREE[0][::-1, ::-1]), ("upright", THREE[0]):
        assert learned(flags | {"data.masks_drawn_on": drawn_on})[1] == lists([expected])


def test_training_crops_of_a_turned_and_reduced_jpeg_keep_the_mask_on_its_pixels(tmp_path):
    stored = THREE[0].repeat(8, 0).repeat(8, 1)
    flags = write_set(tmp_path, [grey(stored)] * 12)
    image = encode(255 * np.eye(3, dtype=np.uint8)[stored], "JPEG", exif=tagged(6), subsampling=0)
    write_files(tmp_path, {f"images/{number}.jpg": image for number in range(12)})
    flags |= {"data.decode_side": 32, "model.image_size": 32, "augment.jitter_probability": 0}
    config, train, _ = settled(flags | {"augment.hue_jitter": 0})
    batch = TrainBatches(train, config, BatchShard(0, 1, 12, 1))[0]
    assert {geometry.decoded_size for geometry in batch.rows.geometries} == {(48, 32)}
    pixels, masks = batch.pixels.numpy(), batch.fields["mask"].numpy()
    is_pure = pixels.max(axis=3) > 200  # The others are padding, or lie on a border.
    assert is_pure.mean() > 0.5
    assert (pixels.argmax(axis=3) == masks)[is_pure].all()
