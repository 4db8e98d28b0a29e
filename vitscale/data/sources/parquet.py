"""Hugging Face's Parquet data sets, for packing."""

import json
import os
import re
import textwrap
from array import array
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from vitscale.data.io.images import Undecodable, files_under, has_image_suffix, read_image_file
from vitscale.data.io.locating import expand_braces, glob, in_natural_order
from vitscale.data.io.paths import LocalPath
from vitscale.data.labels.caption_tables import caption_title, title_captions
from vitscale.data.labels.class_lists import told_apart
from vitscale.data.labels.file_formats import as_cell, import_arrow
from vitscale.data.labels.kinds import LabelColumn
from vitscale.data.labels.tables import Unclear, joined_cells
from vitscale.data.problems import Problem
from vitscale.data.sources.base import DataSource
from vitscale.data.sources.discovery import is_parquet_name, is_shard_name
from vitscale.data.sources.spec import SetSpec
from vitscale.data.sources.split_names import split_in
from vitscale.errors import Unreachable, UserError

_ON_THE_HUB = re.compile(
    r"hf://datasets/([\w.-]+/[\w.-]+)(?:@(refs/(?:convert|pr)/\w+|[\w.%-]+))?(?:/(.*))?", re.ASCII
)
_ROWS_AT_A_TIME, _READ_BYTES = 32, 2**20


def find_parquet(source: str) -> dict[str, list[Path]]:
    """Return the files of each split, or nothing if `source` is something else."""
    match = _ON_THE_HUB.fullmatch(source)
    path = _download(match) if match else Path(source).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a long pattern)
        with path.open("rb") as file:
            return {"": [path]} if is_parquet_name(path.name) or file.read(4) == b"PAR1" else {}
    if os.path.isdir(path):  # noqa: PTH112
        names = files_under(path)
    elif is_parquet_name(path.name) and (matches := _matching(str(path))):
        return {"": matches}
    else:
        names = []
    files = in_natural_order(filter(is_parquet_name, names))
    if match and not files:
        raise UserError(f"{source} has no Parquet files.")
    # Beside shards or images, Parquet files are label tables. But a data set's card has pictures.
    pictures = any(map(has_image_suffix, names))
    has_shards = any(map(is_shard_name, names))
    if not files or has_shards or (pictures and not _holds_images(path / files[0])):
        return {}
    by_split, subsets, totals = defaultdict(list), defaultdict[str, set[str]](set), {}
    for name in files:
        folder, _, last = name.rpartition("/")
        named = re.fullmatch(r"(\w[\w.]*)-\d+-of-(\d+).*", last)
        by_split[split := named[1] if named else split_in(name) or ""].append(path / name)
        subsets[split].add(re.sub(r"-part\d+$", "", folder))
        totals[split] = int(named[2]) if named else 0
    if several := next((sorted(found) for found in subsets.values() if len(found) > 1), None):
        raise UserError(
            f"{source} holds several subsets, such as {several[0]} and {several[1]}. Name one's "
            f"folder, as in {source.rstrip('/')}/{several[0]}."
        )
    if "" in by_split and len(by_split) > 1:
        raise UserError(f"{by_split[''][0]} is of no split, though others are. Pack it by itself.")
    for split, paths in by_split.items():
        if len(paths) < totals[split]:
            raise UserError(
                f"{source} has only {len(paths):,} of the {totals[split]:,} files of the split "
                f"{split}. Get the others or, to pack just these, take the -of- out of their names."
            )
    return dict(by_split)


def _matching(pattern: str) -> list[Path]:
    """Return the files that a glob or a brace pattern names."""
    paths = (LocalPath(Path(text).absolute()) for text in expand_braces(pattern))
    found = (match for path in paths for match in (glob(path) or {"": path}).values())
    return [path for match in found if (path := Path(str(match))).is_file()]


def _holds_images(path: Path) -> bool:
    arrow = import_arrow()
    with suppress(arrow.ArrowException):
        return any("binary" in str(field.type) for field in arrow.parquet.read_schema(path))
    return False


def holds_captions(path: Path, spec: SetSpec) -> bool:
    """Return whether the file's rows have captions, and no column that is meant as a label."""
    arrow, named = import_arrow(), spec.columns.label or spec.label_field
    with suppress(arrow.ArrowException):
        schema = arrow.parquet.read_schema(path)
        features = {} if named else _features(schema)
        has_classes = any(map(_names_in, features.values())) or spec.task
        return not has_classes and title_captions([named] if named else schema.names)
    return False


def _download(match: re.Match[str]) -> Path:
    from huggingface_hub import snapshot_download

    name, revision, folder = match[1], match[2] and unquote(match[2]), (match[3] or "").strip("/")
    wanted = folder if is_parquet_name(folder) else f"{folder}/*.parquet".lstrip("/")
    try:
        root = snapshot_download(
            name, repo_type="dataset", revision=revision, allow_patterns=wanted
        )
    except Exception as error:  # The Hub's client and its HTTP library raise many kinds.
        reason = str(error).partition("\n")[0]
        raise Unreachable(f"Can't get {name} from the Hugging Face Hub: {reason}") from error
    return Path(root, folder)


class Parquet(DataSource):
    """Reads Parquet rows. They have no random access, so images are first copied to `spool`."""

    def __init__(
        self,
        spec: SetSpec,
        spool: IO[bytes],
        labelled: bool,
        is_trusted: bool,
        has_captions: bool = False,
    ) -> None:
        """Only a file that `is_trusted` may name local images in place of holding them."""
        super().__init__(spec.paths, spec.data, spec.role)
        self._spec, files = spec, list(map(Path, spec.paths))
        self._spool, self._is_labelled, self._is_trusted = spool, labelled, is_trusted
        self._ends, self._files = array("q", [0]), array("i")
        self._keys: list[str] = []
        self._labels: list[str | None] = []
        self._captions: list[list[Any]] | None = [] if has_captions else None
        arrow = import_arrow()
        for number, path in enumerate(files):
            try:
                file = arrow.parquet.ParquetFile(path, buffer_size=_READ_BYTES, pre_buffer=False)
                self._copy(number, file)
            except (arrow.ArrowException, Unclear) as error:
                raise UserError(f"Can't read {path} as Parquet: {error}") from error
        spool.flush()
        if len(self) and not self._ends[-1]:
            fix = "Put the images there" if is_trusted else "Download the set, and pack that folder"
            raise UserError(
                f"The rows of {files[0]} hold no bytes, only paths such as {self._keys[0]!r}, "
                f"where no image can be read. {fix}."
            )

    def __len__(self) -> int:
        return len(self._keys)

    def read(self, sample: int) -> bytes:
        start, end = self._ends[sample : sample + 2]
        if start == end:
            raise Undecodable("its row holds no bytes, and names no file that can be read")
        return os.pread(self._spool.fileno(), end - start, start)

    def read_field(self, sample: int, name: str) -> Any:
        """Return a row's captions, which are the only field that is packed."""
        return self._captions[sample] if self._captions else None

    def key(self, sample: int) -> str:
        return self._keys[sample]

    def file_of(self, sample: int) -> str:
        return self.paths[self._files[sample] if len(self) else 0]

    @property
    def has_labels(self) -> bool:
        return any(self._labels)

    def label_column(self) -> LabelColumn:
        return LabelColumn.of(self._labels)

    def label_problems(self) -> list[Problem]:
        lacking = (sample for sample, label in enumerate(self._labels) if label is None)
        return [Problem("has no label.", self.file_of(n), self.key(n)) for n in lacking]

    def _copy(self, number: int, file: Any) -> None:
        path, schema, spec = Path(self.paths[number]), file.schema_arrow, self._spec
        kinds = {field.name: str(field.type) for field in schema}
        pictures = [
            n for n, kind in kinds.items() if re.match(r"(struct<.*bytes: )?\w*binary", kind)
        ]
        (image,) = _choose(
            path, "image_field", spec.image_field, kinds, pictures[:2] or [""], "image"
        )
        features = _features(schema)
        with_names = [name for name in kinds if _names_in(features.get(name))]
        titled = [name for name in kinds if name.lower() in ("label", "labels", "class", "target")]
        named = spec.columns.label or spec.label_field
        likely = with_names or titled or [""]
        labels, keys = list[str](), list[str]()
        captions = list[str]()
        if self._captions is not None:
            usual = caption_title(list(kinds)) or ""
            captions = _choose(path, "label_column", named, kinds, [usual], usual)
        elif self._is_labelled:
            labels = _choose(path, "label_column", named, kinds, likely, "label")
        if spec.columns.key:
            keys = _choose(path, "key_column", spec.columns.key, kinds, [], "")
        self._take_names(path, labels, features)

        columns, row = list(dict.fromkeys([image, *labels, *captions, *keys])), 0
        for batch in file.iter_batches(_ROWS_AT_A_TIME, columns=columns, use_threads=False):
            for record in batch.to_pylist():
                value = record[image]
                cell = value if isinstance(value, dict) else {"bytes": value}
                content = cell["bytes"] or self._named_image(path, cell.get("path"))
                self._ends.append(self._ends[-1] + self._spool.write(content))
                self._files.append(number)
                key = as_cell(record[keys[0]]) if keys else cell.get("path")
                self._keys.append(key or f"{path.name}/{row}")
                self._labels.append(self._label([record[name] for name in labels]))
                if self._captions is not None:
                    cells = (record[name] for name in captions)
                    self._captions.append(
                        [t for c in cells for t in (c if type(c) is list else [c])]
                    )
                row += 1

    def _named_image(self, table: Path, name: str | None) -> bytes:
        """Read the file that a row names, relative to the table or to the working folder."""
        for path in (table.parent / name, Path(name)) if name and self._is_trusted else ():
            with suppress(OSError):
                if path.is_file():
                    return read_image_file(path)
        return b""

    def _take_names(self, path: Path, labels: list[str], features: dict[str, Any]) -> None:
        names: list[str] | None = labels
        if len(labels) <= 1 and self._spec.task != "regression":
            names = _names_in(features.get(labels[0])) if labels else None
        if len(self) and names != self.class_names:
            raise UserError(f"{path} has other class names than {self.paths[0]}.")
        self.class_names = names or None

    def _label(self, values: list[Any]) -> str | None:
        """Return a row's label, or None if it is missing or hidden as -1, as in a test split."""
        if not values or None in values or (values == [-1] and self._spec.task != "regression"):
            return None
        if len(values) == 1:
            return as_cell(values[0]) or None
        return joined_cells(list(map(as_cell, values)), self._spec.task, len(self))


def _choose(
    path: Path,
    setting: str,
    named: str | None,
    kinds: dict[str, str],
    likely: list[str],
    usual: str,
) -> list[str]:
    """Return the columns that the user has named, or else the one that is clearly meant."""
    if named:
        chosen = [named] if named in kinds or setting != "label_column" else named.split(",")
    else:
        only = likely[0] if len(likely) == 1 else ""
        chosen = [usual if usual in likely else only]
    is_image = setting != "image_field" or "binary" in kinds.get(chosen[0], "")
    if not (set(chosen) <= kinds.keys() and is_image):
        columns = textwrap.shorten(", ".join(kinds), 300)
        others = ", or add --unlabelled" if setting == "label_column" else ""
        raise UserError(f"{path} has the columns {columns}. Name one as --data.{setting}{others}.")
    return chosen


def _features(schema: Any) -> dict[str, Any]:
    """Return what the `datasets` library has recorded about each column."""
    with suppress(ValueError, LookupError, TypeError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def _names_in(feature: Any) -> list[str] | None:
    """Return the class names of a ClassLabel or a list of them, with repeats numbered."""
    inner = feature[0] if feature and isinstance(feature, list) else feature
    inner = inner.get("feature", inner) if isinstance(inner, dict) else None
    names = inner.get("names") if isinstance(inner, dict) else None
    return told_apart(map(str, names)) if isinstance(names, list) else None
