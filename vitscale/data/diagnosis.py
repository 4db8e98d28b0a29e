"""What an index's summary means for the user, in words."""

from collections.abc import Sequence

from vitscale.config import DataConfig
from vitscale.credentials import redact
from vitscale.data.finding.shards import Shard
from vitscale.data.image_files import IMAGE_SUFFIXES
from vitscale.data.indexing.joining import FOLDER, MAX_PROBLEMS, TABLE, ShardProblem, Summary
from vitscale.data.problems import Problem
from vitscale.data.storage import Place
from vitscale.errors import did_you_mean

_FIELDS_SHOWN = 30


def shard_problems(summary: Summary, shards: Sequence[Shard]) -> list[Problem]:
    problems = _named(summary.problems, shards)
    for shard, found in zip(shards, summary.shard_sizes, strict=True):
        # The tar is whole, so the side file is the likelier to be wrong, and it may be read-only.
        if shard.claim and shard.claim.samples not in (None, found):
            message = (
                f"has {found:,} samples, but {shard.claim.side_file} says "
                f"{shard.claim.samples:,}. The {found:,} are used."
            )
            problems.append(Problem(message, str(shard), stops_training=False))
    return problems


def no_images(summary: Summary, sources: Sequence[str]) -> Problem:
    message = f"The shards at {_listed(sources)} hold no images."
    if summary.skipped:
        message += f" All {summary.skipped:,} are skipped, for a negative {summary.source}."
    elif summary.first_stray:
        message += f" They hold such as {summary.first_stray!r}; see data.image_field."
    return Problem(message)


def label_problems(
    summary: Summary, shards: Sequence[Shard], sources: Sequence[str], data: DataConfig
) -> list[Problem]:
    problems = _named(summary.label_problems, shards)
    if summary.labels:
        return problems
    if summary.source == TABLE:
        example = f"Its rows have keys such as {summary.first_row!r} (data.key_column)."
        return [
            Problem(f"The table labels no image at {_listed(sources)}. {example} {problems[0]}")
        ]
    fields = sorted(summary.fields, key=lambda name: (name.count("."), name))[:_FIELDS_SHOWN]
    wanted = data.label_field or "cls"
    could_label = [name for name in summary.fields if f".{name}" not in IMAGE_SUFFIXES]
    nothing = Problem(
        f"The samples at {_listed(sources)} have no labels in the field {wanted}. "
        f"The fields found are: {', '.join(fields)}."
        f"{did_you_mean(f'json.{wanted}', could_label) if data.label_field else ''} "
        f"Give one of them, or {FOLDER}, as data.label_field, or give a table as data.labels."
    )
    return [nothing, *(p for p in problems if not p.message.startswith("has no label"))]


def notes(summary: Summary, table: Place | None) -> list[str]:
    """What is no problem if the user means it."""
    found = []
    if summary.source == FOLDER:
        found.append(f"The labels are the images' folders, such as {summary.labels[0]!r}.")
    if summary.skipped:
        found.append(f"{summary.skipped:,} samples are skipped, for a negative {summary.source}.")
    if summary.strays:
        found.append(
            f"{summary.strays:,} members belong to no image, such as {summary.first_stray!r}."
        )
    if table and summary.labels:
        unused = f" {summary.unused_rows:,} of its rows, such as {summary.first_row!r}, name none."
        found.append(f"The images' labels are from {table}.{unused if summary.unused_rows else ''}")
    return found


def _named(problems: list[ShardProblem], shards: Sequence[Shard]) -> list[Problem]:
    named = [Problem(message, str(shards[shard]), key) for shard, key, message in problems]
    if len(named) >= MAX_PROBLEMS:
        named.append(Problem(f"Only the first {MAX_PROBLEMS:,} such problems are listed."))
    return named


def _listed(sources: Sequence[str]) -> str:
    return ", ".join(map(redact, sources[:3])) + (" and more" if sources[3:] else "")
