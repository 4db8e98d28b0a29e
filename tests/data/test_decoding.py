import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.support.shards import encode, flat_png
from vitscale.config import DataConfig
from vitscale.data.io.images import Undecodable, decode, decode_boxes
from vitscale.data.pipeline.transforms import evaluation_view

ORANGE, GREY, WHITE = (255, 128, 0), (128, 128, 128), (255, 255, 255)


def flat(mode, colour):
    return Image.new(mode, (16, 8), colour)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return image


def png_chunk(kind, content):
    return (
        struct.pack(">I", len(content))
        + kind
        + content
        + struct.pack(">I", zlib.crc32(kind + content))
    )


def raw_png(width, height, bits, colour_type, rows):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0))
    return (
        flat_png()[:8] + header + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")
    )


KINDS = {
    **{
        name: (encode(flat("RGB", ORANGE), name), ORANGE)
        for name in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "TGA", "AVIF")
    },
    "grey JPEG": (encode(flat("L", 128), "JPEG"), GREY),
    "one bit": (encode(flat("1", 1)), WHITE),
    "palette": (encode(palette()), ORANGE),
    "clear palette entry": (encode(palette(), transparency=1), WHITE),
    "clear GIF": (encode(palette(), "GIF", transparency=1), WHITE),
    "clear colour": (encode(flat("RGB", ORANGE), transparency=ORANGE), WHITE),
    "opaque alpha": (encode(flat("RGBA", (*ORANGE, 255))), ORANGE),
    "half alpha": (encode(flat("RGBA", (0, 0, 0, 127))), GREY),
    "clear WebP": (encode(flat("RGBA", (9, 9, 9, 0)), "WEBP"), WHITE),
    "grey and alpha": (encode(flat("LA", (0, 127))), GREY),
    "CMYK JPEG": (encode(flat("CMYK", (0, 127, 255, 0)), "JPEG"), ORANGE),
    "CMYK TIFF": (encode(flat("CMYK", (0, 127, 255, 0)), "TIFF"), ORANGE),
    "CMYK, bad profile": (encode(flat("CMYK", (0, 127, 255, 0)), "JPEG", icc_profile=b"x"), ORANGE),
    "Lab": (encode(flat("LAB", (137, 128, 128)), "TIFF"), GREY),
    "16-bit grey PNG": (encode(flat("I;16", 0x8080)), GREY),
    "16-bit big-endian TIFF": (encode(flat("I;16B", 0x8080), "TIFF"), GREY),
    "16-bit PGM": (b"P5 16 8 65535\n" + b"\x80\x80" * 128, GREY),
    "16-bit colour": (raw_png(16, 8, 16, 2, (b"\0" + b"\xff\xff\x80\x80\0\0" * 16) * 8), ORANGE),
    "float TIFF": (encode(flat("F", 0.502), "TIFF"), GREY),
    "animation": (
        encode(flat("RGB", ORANGE), "GIF", save_all=True, append_images=[flat("RGB", GREY)]),
        ORANGE,
    ),
    "damaged EXIF": (encode(flat("RGB", ORANGE), "JPEG", exif=b"Exif\0\0broken!!"), ORANGE),
}


@pytest.mark.parametrize(("encoded", "colour"), KINDS.values(), ids=KINDS)
def test_each_kind_gives_the_picture_that_a_viewer_shows(encoded, colour):
    np.testing.assert_allclose(decode(encoded), np.full((8, 16, 3), colour), atol=3)
    (part,) = decode_boxes(encoded, lambda *_: [(1, 1, 5, 4)])
    np.testing.assert_allclose(part, np.full((3, 4, 3), colour), atol=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_turns_the_picture_upright(orientation, kind):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = np.random.default_rng(0).integers(0, 256, (8, 16, 3), dtype=np.uint8)
    encoded = encode(pixels, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded)))
    assert upright.size == ((16, 8) if orientation < 5 else (8, 16))
    np.testing.assert_array_equal(decode(encoded), upright)
    np.testing.assert_array_equal(decode_boxes(encoded, lambda w, h: [(0, 0, w, h)])[0], upright)


def cmyk_profile(paper, ink):
    """Return a minimal ICC profile, with Lab for each corner of CMYK. Only K prints."""
    ramp = bytes(range(256))
    identity = b"".join(struct.pack(">i", 65536 * (n % 4 == 0)) for n in range(9))
    corners = bytes([*paper, *ink] * 8)
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    tags = struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    header = struct.pack(
        ">I4xI4s4s4s12x4s", 144 + len(table), 0x02100000, b"prtr", b"CMYK", b"Lab ", b"acsp"
    )
    return header.ljust(128, b"\0") + tags + table


def test_a_cmyk_profile_decides_the_colours():
    profile = cmyk_profile(paper=(137, 128, 128), ink=(0, 128, 128))  # L* 53.7 is sRGB's 128
    encoded = encode(flat("CMYK", (0, 127, 255, 0)), "JPEG", icc_profile=profile)
    np.testing.assert_allclose(decode(encoded), np.full((8, 16, 3), GREY), atol=3)


@pytest.mark.parametrize("side", [12_300, 60_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    with pytest.raises(Undecodable, match="over the limit of 150,000,000 pixels"):
        decode(raw_png(side, side, 8, 2, b""))


def test_a_thin_strip_is_cropped_before_it_is_enlarged():
    strip = Image.new("RGB", (1, 3_000_000), ORANGE)
    assert (evaluation_view(strip, (224, 224), DataConfig())[0] == ORANGE).all()


def test_postscript_is_never_run():
    with pytest.raises(Undecodable, match="in no format"):
        decode(encode(flat("RGB", ORANGE), "EPS"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "PPM"])
def test_a_mutated_image_gives_a_picture_or_is_undecodable(kind):
    rng, failures = random.Random(0), 0
    for _ in range(60):
        mutated = bytearray(KINDS[kind][0])
        mutated[rng.randrange(len(mutated))] = rng.randrange(256)
        try:
            assert decode(bytes(mutated[: rng.choice([None, 30, -20])])).mode == "RGB"
        except Undecodable:
            failures += 1
    assert 0 < failures < 60
