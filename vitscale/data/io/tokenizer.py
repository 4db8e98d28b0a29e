"""A text tower's tokenizer. transformers runs it, and a copy is stored with the weights."""

import logging
import os
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np

from vitscale.config.text import TextConfig
from vitscale.errors import Damaged, Unreachable, UserError, first_line, missing_extra
from vitscale.store.atomic import make_durable

FOLDER = "tokenizer"  # This is beside the weights, in a checkpoint or a model folder.
_CHECKSUM = "vitscale.crc32"
_CHARACTERS_PER_TOKEN = 64  # No token is longer, so the rest of a text needs no tokenising.


@dataclass(frozen=True)
class Tokenizer:
    """Turns texts into rows of token ids. Its files are read at the first use."""

    location: str  # This is a folder, or a Hugging Face id.
    revision: str | None = None
    has_checksum: bool = False

    @classmethod
    def stored_in(cls, folder: Path) -> Self | None:
        """Return the tokenizer of a checkpoint or a model folder, if that has one."""
        return cls(str(folder / FOLDER), has_checksum=True) if (folder / FOLDER).is_dir() else None

    def __call__(self, texts: Sequence[str], length: int) -> np.ndarray:
        """Return ids (texts, length). A longer text is cut, and keeps its end token."""
        rows = self._ids(texts, length)
        padding = self._loaded.pad_token_id
        tokens = np.full((len(rows), length), self.end_token or 0 if padding is None else padding)
        for row, ids in zip(tokens, rows, strict=True):
            row[: len(ids)] = ids
        return tokens

    def count_overlong(self, texts: Sequence[str], length: int) -> int:
        return sum(len(ids) > length for ids in self._ids(texts, length + 1))

    @property
    def vocabulary(self) -> int:
        return len(self._loaded)

    @cached_property
    def end_token(self) -> int | None:
        """The id that is appended to every text, if there is one."""
        last = self._ids(["a"], 8)[0][-1]
        return last if last in self._loaded.all_special_ids else None

    @cached_property
    def files(self) -> dict[str, bytes]:
        """The files that transformers saves for it, by name."""
        if self.has_checksum:
            return self._stored_files()
        with tempfile.TemporaryDirectory() as folder:
            self._loaded.save_pretrained(folder)
            return _files_in(Path(folder))

    def is_like(self, other: "Tokenizer") -> bool:
        """Return whether the two have one vocabulary, and treat a varied sentence alike."""
        probe = ["A photo of 2 Cafés, (and) a dog's <ball>!"]
        is_same_vocabulary = self._loaded.get_vocab() == other._loaded.get_vocab()
        return is_same_vocabulary and bool((self(probe, 64) == other(probe, 64)).all())

    def check_fit(self, text: TextConfig) -> None:
        """Raise unless a tower with these settings can read this tokenizer's ids."""
        if self.vocabulary > text.vocabulary:
            raise UserError(
                f"The tokenizer {self.location} has {self.vocabulary:,} tokens, but "
                f"text.vocabulary is {text.vocabulary:,}. Give the tower's own as --text.tokenizer."
            )
        if text.causal and self.end_token != text.end_id:
            found = "no token" if self.end_token is None else f"the token {self.end_token}"
            raise UserError(
                f"A causal text tower is read at its end token, {text.end_id}, but the tokenizer "
                f"{self.location} ends a text with {found}. Give another as --text.tokenizer or, "
                "for a new tower, set --text.causal false."
            )

    def write(self, folder: Path) -> None:
        """Write the files into a folder, as transformers expects them. Raises OSError."""
        for name, content in self.files.items():
            (folder / name).write_bytes(content)
            make_durable(folder / name)

    def store_in(self, folder: Path) -> None:
        """Write the copy that `stored_in` reads. Raises OSError."""
        (own := folder / FOLDER).mkdir()
        self.write(own)
        (own / _CHECKSUM).write_text(_checksum(self.files))
        make_durable(own / _CHECKSUM)
        make_durable(own)

    def _ids(self, texts: Sequence[str], most: int) -> list[list[int]]:
        texts = [text[: most * _CHARACTERS_PER_TOKEN] for text in texts]
        # SigLIP 2 was trained on lower case. Its tokenizer says so, but leaves it to the caller.
        if self._loaded.init_kwargs.get("do_lower_case"):
            texts = [text.lower() for text in texts]
        # A text that spells out a special token, such as </s>, stays text.
        options = {"truncation": True, "max_length": most, "split_special_tokens": True}
        return self._loaded(texts, **options)["input_ids"] if texts else []

    def _stored_files(self) -> dict[str, bytes]:
        files = _files_in(Path(self.location))
        if files.pop(_CHECKSUM, b"").decode(errors="replace") != _checksum(files):
            raise Damaged(f"{self.location} is damaged: it fails its checksum. Restore it.")
        return files

    @cached_property
    def _loaded(self) -> Any:
        if lacking := [name for name in ("transformers", "sentencepiece") if not find_spec(name)]:
            raise missing_extra("Tokenising", "text", " ".join(lacking))
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The loader's workers fork.
        from transformers import AutoTokenizer, PreTrainedConfig

        # It reads the model's config to find the tokenizer's class, and warns of ids in there.
        logging.getLogger("transformers.configuration_utils").setLevel(logging.ERROR)
        options: dict[str, Any] = {"revision": self.revision, "trust_remote_code": False}
        if self.has_checksum and self.files:  # This verifies them. They need no model's config.
            options["config"] = PreTrainedConfig()
        try:
            loaded = AutoTokenizer.from_pretrained(os.path.expanduser(self.location), **options)  # noqa: PTH111
        except Exception as error:  # The Hub's client and each tokenizer raise their own types.
            raise Unreachable(
                f"Can't load the tokenizer {self.location}: {first_line(error)} Give "
                "--text.tokenizer a Hugging Face id, or a folder that save_pretrained wrote."
            ) from error
        if len(loaded) <= len(loaded.all_special_ids):  # transformers makes one out of no files.
            raise UserError(f"{self.location} has no tokenizer. Give one as --text.tokenizer.")
        loaded.truncation_side = "right"
        return loaded

    def __getstate__(self) -> dict[str, Any]:
        """Send other ranks its place alone, since the files can take tens of megabytes."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


def _files_in(folder: Path) -> dict[str, bytes]:
    files = (path for path in sorted(folder.iterdir()) if not path.name.startswith("."))
    return {path.name: path.read_bytes() for path in files if path.is_file()}


def _checksum(files: Mapping[str, bytes]) -> str:
    return "".join(f"{zlib.crc32(content):08x} {name}\n" for name, content in files.items())
