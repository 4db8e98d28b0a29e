"""From paths to a dataset, through the source that reads them."""

from collections.abc import Sequence

from vitscale.config import DataConfig
from vitscale.config.plugins import find
from vitscale.data.problems import refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.mixture import Mixture
from vitscale.data.sources.base import DataSource, Role
from vitscale.data.sources.folders import ImageFolders, holds_loose_images

_DEFAULTS = DataConfig()


def open_dataset(
    paths: Sequence[str], data: DataConfig = _DEFAULTS, role: Role = "train", strict: bool = True
) -> Dataset:
    """Unless `strict`, what is damaged is left out and only listed in `problems`."""
    if data.weights and role == "train":
        source: DataSource = Mixture([Dataset(_source([p], data, role)) for p in paths], data)
    else:
        source = _source(paths, data, role)
    dataset = Dataset(source)
    if strict:
        refuse(dataset.problems)
    return dataset


def _source(paths: Sequence[str], data: DataConfig, role: Role) -> DataSource:
    if data.source == "shards" and paths and all(map(holds_loose_images, paths)):
        return ImageFolders(paths, data, role)
    return find("data.source", data.source)(paths, data, role)
