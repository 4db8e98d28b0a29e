"""Which files are images, and how large one may be."""

import re

MAX_FILE_BYTES = 256 * 2**20
MAX_PIXELS = 150_000_000
SIGNATURE_BYTES = 12

# Fixed, so that Pillow's version doesn't decide how many samples a shard has.
IMAGE_SUFFIXES = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".gif"),
        *(".bmp", ".dib", ".tif", ".tiff", ".jp2", ".j2k", ".jpx", ".jpf", ".ppm", ".pgm", ".pbm"),
        *(".pnm", ".pfm", ".tga", ".pcx", ".ico", ".psd", ".qoi", ".sgi", ".dds", ".xbm", ".xpm"),
        *(".heic", ".heif", ".jxl"),  # these need a plug-in, but must not be passed over in silence
    }
)
_SIGNATURES = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*")


def has_signature(start: bytes) -> bool:
    """Whether a file that starts so is a JPEG, PNG, GIF, WebP or TIFF, whatever its name."""
    return bool(_SIGNATURES.match(start))


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES
