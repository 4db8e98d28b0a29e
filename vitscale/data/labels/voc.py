"""Reading an image's boxes from Pascal VOC's XML."""

from xml.etree.ElementTree import Element, ParseError, TreeBuilder, XMLParser

from vitscale.data.io.text import composed
from vitscale.data.labels.box_tables import DIFFICULT, USUAL, Annotation, Object, checked_corners

_SIDES = "xmin", "ymin", "xmax", "ymax"
_TRUTHS = {"1": True, "true": True, "0": False, "false": False, "unspecified": False, "": False}


def read_voc(content: bytes) -> Annotation:
    """Read the objects, but not their parts. Raise ValueError if the file isn't VOC's."""
    try:
        parser = XMLParser(target=_WithoutEntities())
        parser.feed(content.lstrip() if content.lstrip().startswith(b"<?xml") else content)
        root = parser.close()
    except (ParseError, LookupError) as error:
        raise ValueError(f"it is not well-formed XML ({error})") from error
    if root.tag != "annotation":
        raise ValueError(f"it begins with <{root.tag[:40]}>, and VOC's files with <annotation>")
    height, width = (_side(root.findtext(f"size/{name}")) for name in ("height", "width"))
    objects = list(map(_object, root.findall("object")))
    if not objects and root.find(".//bndbox") is not None:
        raise ValueError("its boxes are not in <object> elements directly below <annotation>")
    return Annotation(objects, (height, width) if height and width else None)


class _WithoutEntities(TreeBuilder):
    def doctype(self, *declaration: str | None) -> None:
        """Stop before any entity is declared. One could expand to gigabytes, or name a file."""
        raise ValueError("it has a DOCTYPE, which VOC's files don't have")


def _side(text: str | None) -> int:
    """Return a stated height or width, or 0 for the blanks and words that some tools write."""
    whole = (text or "").strip().partition(".")[0]
    return int(whole) if whole.isdecimal() and len(whole) < 10 else 0


def _object(element: Element) -> Object:
    if not (name := composed(element.findtext("name", "").strip())):
        raise ValueError("an object has no <name>")
    written = [element.findtext(f"bndbox/{side}", "") for side in _SIDES]
    if not all(written):
        raise ValueError(f"its {name[:40]!r} has no <bndbox> with {', '.join(_SIDES)}")
    x0, y0, x1, y1 = checked_corners(*written)
    if (difficult := element.findtext("difficult", "").strip().lower()) not in _TRUTHS:
        raise ValueError(f"<difficult> is {difficult[:40]!r}, and neither 0 nor 1")
    if x0 < x1 and y0 < y1:  # VOC counts pixels from 1 and includes both ends. Some tools write 0.
        x0, y0 = (low - 1 if low >= 1 else low for low in (x0, y0))
    return Object((x0, y0, x1, y1), name, DIFFICULT if _TRUTHS[difficult] else USUAL)
