"""ImageNet's validation labels, from ILSVRC2012_devkit_t12.tar.gz."""

import io
import tarfile

from vitscale.data.storage import Place
from vitscale.errors import UserError, missing_extra


def read_devkit(place: Place) -> tuple[list[str], list[str]]:
    """Each image's name and WordNet id. The devkit's own ids follow meta.mat, not their order."""
    try:
        from scipy.io import loadmat
    except ImportError as error:
        raise missing_extra(f"Reading {place}", "devkit", "scipy") from error

    archive = io.BytesIO(place.content())
    try:
        with tarfile.open(fileobj=archive) as tar:
            meta = loadmat(io.BytesIO(_member(tar, "data/meta.mat")), squeeze_me=True)
            truth = _member(tar, "data/ILSVRC2012_validation_ground_truth.txt").split()
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in meta["synsets"]}
        labels = [wnids[int(number)] for number in truth]
    except (tarfile.TarError, EOFError, OSError, ValueError, LookupError) as error:
        raise UserError(f"{place} is not a whole devkit of ILSVRC2012: {error}") from error
    return [f"ILSVRC2012_val_{n:08d}.JPEG" for n in range(1, len(labels) + 1)], labels


def _member(tar: tarfile.TarFile, ending: str) -> bytes:
    for info in tar:
        if info.name.endswith(ending) and (file := tar.extractfile(info)):
            return file.read()
    raise ValueError(f"it has no {ending}")
