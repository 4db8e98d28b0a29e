"""What it takes to open one set, worked out once from the run's data settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeVar

from vitscale.config import DataConfig
from vitscale.config.run import Task
from vitscale.data.io.disk_cache import DiskCache
from vitscale.data.io.locating import locate_file
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.retries import RetryPolicy
from vitscale.data.labels.class_lists import read_class_list
from vitscale.data.labels.tables import ColumnChoice
from vitscale.data.sample import Field
from vitscale.errors import UserError

Role = Literal["train", "val"]
F = TypeVar("F", bound=Field)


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

    # If a field has a store, as masks do, data.labels and data.label_field are these instead.
    annotations: str | None
    ending: str | None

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
        stored = [name for name, kind in (fields or {}).items() if kind.store]
        if stored[1:]:
            raise UserError(f"data.labels can give only one of the fields {' and '.join(stored)}.")
        is_val, has_store = role == "val", bool(stored)
        labels = (is_val and data.val_labels) or data.labels
        return cls(
            paths=tuple(getattr(data, role) if paths is None else paths),
            role=role,
            source=data.source,
            weights=() if is_val else data.weights,
            fields=fields or {},
            image_field=data.image_field,
            image_list=data.val_list if is_val else data.train_list,
            table=None if has_store else labels,
            table_setting="data.labels",
            is_table_shared=bool(data.weights or (data.val and not data.val_labels)),
            columns=ColumnChoice(data.key_column, data.label_column, data.task),
            label_field=None if has_store else data.label_field,
            classes=None if has_store else data.classes,
            task=data.task,
            annotations=labels if has_store else None,
            ending=data.label_field if has_store else None,
            check_manifest=data.check_manifest,
            white_level=data.white_level,
            max_undecodable=data.max_undecodable,
            retry_policy=RetryPolicy.of(data),
            disk_cache=DiskCache.of(data),
            data=data,
        )

    def with_own_table(self, table: str | None) -> Self:
        """Return a copy that is labelled by this table, which no other set shares."""
        if self.store:
            return replace(self, annotations=table, is_table_shared=False)
        return replace(self, table=table, is_table_shared=False)

    @property
    def annotated(self) -> Field | None:
        """The field that has a store, and so takes data.labels."""
        return next((kind for kind in self.fields.values() if kind.store), None)

    @property
    def store(self) -> str | None:
        return self.annotated.store if self.annotated else None

    @property
    def optional_field(self) -> str | None:
        """Where a sample holds the field with a store, if it may lack that, as it may a caption."""
        field = self.annotated
        return self.ending or field.stored_as if field and field.may_be_missing else None

    def field_of(self, kind: type[F]) -> F | None:
        return next((each for each in self.fields.values() if isinstance(each, kind)), None)

    @property
    def labels_setting(self) -> str:
        """The setting that messages tell the user to give annotations as."""
        is_beside_train = self.role == "val" and self.table_setting == "data.labels"
        return "data.val_labels" if is_beside_train else self.table_setting

    @property
    def stored_fields(self) -> list[str]:
        """The names under which the source holds the fields, other than one with a store."""
        return sorted({k.stored_as for k in self.fields.values() if not k.store})

    def locate(self, file: str) -> StoragePath:
        return locate_file(file, self.retry_policy)

    def read_classes(self) -> list[str] | None:
        """Read the class list that the user has given as data.classes, if any."""
        return read_class_list(self.locate(self.classes)) if self.classes else None
