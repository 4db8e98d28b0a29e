"""What it takes to open one set, worked out once from the run's data settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from vitscale.config import DataConfig
from vitscale.config.run import Task
from vitscale.data.io.disk_cache import DiskCache
from vitscale.data.io.locating import locate_file
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.retries import RetryPolicy
from vitscale.data.labels.class_lists import read_class_list
from vitscale.data.labels.masks import Mask
from vitscale.data.labels.tables import ColumnChoice
from vitscale.data.sample import Field

Role = Literal["train", "val"]


@dataclass(frozen=True)
class SetSpec:
    """One set's files and how to read them. Fields named like data settings mean the same."""

    paths: tuple[str, ...]
    role: Role  # It chooses among the splits of a folder that holds several.
    source: str
    weights: tuple[float, ...]
    fields: Mapping[str, Field]
    image_field: str | None
    image_list: str | None

    table: str | None
    table_setting: str  # Messages tell the user to give a table as this.
    is_table_shared: bool  # If true, the table may be meant for another set.
    columns: ColumnChoice
    label_field: str | None
    classes: str | None
    task: Task | None

    # If the objective needs masks, data.labels and data.label_field are these instead.
    masks: str | None
    mask_ending: str | None

    check_manifest: bool
    white_level: float | None
    max_undecodable: float | None
    retry_policy: RetryPolicy
    disk_cache: DiskCache | None
    data: DataConfig  # A plug-in's source reads it, and so does the matching of masks.

    @classmethod
    def of(
        cls,
        data: DataConfig,
        role: Role = "train",
        paths: Sequence[str] | None = None,
        fields: Mapping[str, Field] | None = None,
    ) -> Self:
        """Describe data.train or data.val, or other `paths` that are read with their settings."""
        is_val, has_masks = role == "val", _mask_among(fields or {}) is not None
        labels = (is_val and data.val_labels) or data.labels
        return cls(
            paths=tuple(getattr(data, role) if paths is None else paths),
            role=role,
            source=data.source,
            weights=() if is_val else data.weights,
            fields=fields or {},
            image_field=data.image_field,
            image_list=data.val_list if is_val else data.train_list,
            table=None if has_masks else labels,
            table_setting="data.labels",
            is_table_shared=bool(data.weights or (data.val and not data.val_labels)),
            columns=ColumnChoice(data.key_column, data.label_column, data.task),
            label_field=None if has_masks else data.label_field,
            classes=None if has_masks else data.classes,
            task=data.task,
            masks=labels if has_masks else None,
            mask_ending=data.label_field if has_masks else None,
            check_manifest=data.check_manifest,
            white_level=data.white_level,
            max_undecodable=data.max_undecodable,
            retry_policy=RetryPolicy.of(data),
            disk_cache=DiskCache.of(data),
            data=data,
        )

    def with_own_table(self, table: str | None) -> Self:
        """Return a copy that is labelled by this table, which no other set shares."""
        if self.mask_field:
            return replace(self, masks=table, is_table_shared=False)
        return replace(self, table=table, is_table_shared=False)

    @property
    def mask_field(self) -> Mask | None:
        return _mask_among(self.fields)

    @property
    def masks_setting(self) -> str:
        """The setting that messages tell the user to give masks as."""
        is_beside_train = self.role == "val" and self.table_setting == "data.labels"
        return "data.val_labels" if is_beside_train else self.table_setting

    @property
    def stored_fields(self) -> list[str]:
        """The names under which the source holds the fields, other than the masks."""
        return sorted({k.stored_as for k in self.fields.values() if not isinstance(k, Mask)})

    def locate(self, file: str) -> StoragePath:
        return locate_file(file, self.retry_policy)

    def read_classes(self) -> list[str] | None:
        """Read the class list that the user has given as data.classes, if any."""
        return read_class_list(self.locate(self.classes)) if self.classes else None


def _mask_among(fields: Mapping[str, Field]) -> Mask | None:
    return next((kind for kind in fields.values() if isinstance(kind, Mask)), None)
