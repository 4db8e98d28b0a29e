"""`vitscale check`: report on a data set, and say whether training would start."""

import statistics
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitscale.cli.parser import Parser, positive
from vitscale.cli.results import prepare_outputs
from vitscale.config import Config
from vitscale.credentials import redact
from vitscale.errors import UserError
from vitscale.store.json_files import as_json
from vitscale.training.configuration import run_config

if TYPE_CHECKING:
    from vitscale.data.io.tokenizer import Tokenizer
    from vitscale.data.sets.box_classes import BoxReport
    from vitscale.data.sets.captioned import CaptionReport
    from vitscale.data.sets.check import MaskReport, Report, SetReport

_PROBLEMS_SHOWN, _CLASSES_SHOWN = 200, 40
_FOR_MASKS = {"objective.name": "segment", "model.head": "segment_linear"}


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    add("shards", nargs="*", metavar="SHARDS", help="As for --data.train.")
    add("--decode", action="store_true", help="Decode every image, instead of 1,000.")
    add("--contact_sheet", type=Path, metavar="FILE", help="Draw 48 samples with their labels.")
    parser.add_only()
    add("--unlabelled", action="store_true", help="Don't ask for labels.")
    add("--ranks", type=positive, default=1, metavar="N", help="The run's ranks. Default: 1.")
    add("--json", action="store_true", help="Print one JSON object.")
    parser.add_overwrite()
    parser.usage = "%(prog)s SHARDS [--data.labels FILE] [--json] [the flags of pretrain]"
    options, flags = parser.parse_with_run(args)
    if options.shards:
        flags["data.train"] = options.shards + flags.get("data.train", [])
    config = run_config(flags, demo=False)
    if not config.data.train:
        parser.error("give the shards to check")

    with redirect_stdout(sys.stderr):  # This keeps progress out of the report.
        report = _check(config, options, flags)
    if options.json:
        print(as_json(_as_object(report)))
    else:
        _show(report)
    if not report.training_would_start:
        sys.exit(UserError.exit_status)


def _check(config: Config, options: Namespace, flags: dict[str, Any]) -> "Report":
    from vitscale.data.labels.boxes import Boxes
    from vitscale.data.labels.captions import Captions
    from vitscale.data.problems import Problem
    from vitscale.data.sets.captioned import with_tokenizer
    from vitscale.data.sets.check import Report, check, write_contact_sheet
    from vitscale.data.sets.opening import open_sets, packed_stores
    from vitscale.data.sources.annotation_kinds import named_stores
    from vitscale.objectives.spec import spec_of

    prepare_outputs(config, options.overwrite, options.contact_sheet)
    has_run_flags = any(not name.startswith("data.") and flags[name] for name in flags)
    may_choose = not (has_run_flags or options.unlabelled)
    if options.only and not may_choose:
        raise UserError(
            "--only can't go with --unlabelled, or with a run, whose objective chooses."
        )

    try:
        stores = [options.only] if options.only else []
        if may_choose and not stores:
            stores = named_stores(config.data, config.data.train)
        if not stores:
            fields = spec_of(config).fields
            train, val = open_sets(config.data, False, fields, config.is_zero_shot("val"))
            stores = packed_stores(train) if may_choose else []
        if "masks" in stores:  # The flags describe no run, so masks are checked for a usual one.
            config = run_config(flags | _FOR_MASKS, demo=False)
        needs, alone = spec_of(config), {"boxes": Boxes(), "captions": Captions()}
        is_without_run = len(stores) == 1 and stores[0] in alone
        if stores:
            fields = {stores[0]: alone[stores[0]]} if is_without_run else needs.fields
            train, val = open_sets(config.data, strict=False, fields=fields)
        if tokenizer := _tokenizer(config):
            train = with_tokenizer(train, config, tokenizer)
            val = val and with_tokenizer(val, config, tokenizer)
        is_labelled = bool(needs.needs_labels) and not (options.unlabelled or stores)
        report = check(config, train, val, options.decode, is_labelled)
    except UserError as error:
        return Report(problems=[Problem(str(error))])
    if stores[1:]:
        report = _with_boxes_too(report, config)
    if options.contact_sheet and len(train):
        write_contact_sheet(report.with_masks or train, options.contact_sheet, report.with_boxes)
    if not report.training_would_start:
        return report
    if not has_run_flags and len(train) < config.train.batch_size:
        report.notes.append(f"A run needs a train.batch_size of {len(train):,} at most.")
        config = config.with_train(batch_size=options.ranks)

    from vitscale.training.rehearsal import rehearse

    sets = None if (options.unlabelled or is_without_run) and needs.needs_labels else (train, val)
    known = set(map(str, report.problems))
    report.problems.extend(p for p in rehearse(config, options.ranks, sets) if str(p) not in known)
    return report


def _tokenizer(config: Config) -> "Tokenizer | None":
    """Return the run's tokenizer, which tells the captions that are too long."""
    from vitscale.training.initial_weights import open_initial_weights
    from vitscale.training.text_setup import settle_text

    origin = None
    if config.text_tower and config.init:
        hints = config.model.model_dump()
        origin = open_initial_weights(config.init, config.init_ema, config.output, hints).card
    return settle_text(config, origin, None)[1]


def _with_boxes_too(report: "Report", config: Config) -> "Report":
    """Add the boxes of data that has masks too. If either has a problem, say how to drop it."""
    from vitscale.data.labels.boxes import Boxes
    from vitscale.data.problems import Problem
    from vitscale.data.sets.check import with_boxes
    from vitscale.data.sets.opening import data_notes, open_sets
    from vitscale.data.sources.annotation_kinds import CHOOSE

    try:
        train, val = open_sets(config.data, strict=False, fields={"boxes": Boxes()})
    except UserError as error:
        report.problems.append(Problem(str(error)))
    else:
        found = train.problems + (val.problems if val is not None else [])
        report.problems.extend([each for each in found if each not in report.problems])
        report.notes.extend([each for each in data_notes(train, val) if each not in report.notes])
        report = with_boxes(report, config, train, val)
    if not report.training_would_start:
        report.notes.append(f"Both the masks and the boxes were checked. {CHOOSE}")
    return report


def _as_object(report: "Report") -> dict[str, Any]:
    def of_set(found: "SetReport") -> dict[str, Any]:
        pictures = found.pictures and {
            **vars(found.pictures),
            "width": found.pictures.width and found.pictures.width._asdict(),
            "height": found.pictures.height and found.pictures.height._asdict(),
            "undecodable": len(found.pictures.undecodable),
        }
        kinds = {name: vars(found)[name] for name in ("masks", "boxes", "captions")}
        stores = {name: each and vars(each) for name, each in kinds.items()}
        return vars(found) | {"pictures": pictures} | stores

    return {
        "training_would_start": report.training_would_start,
        **of_set(report.train),
        "classes": report.classes,
        "task": report.task,
        "val": report.val and of_set(report.val),
        "problems": [p._asdict() | {"message": redact(str(p))} for p in report.problems],
        "notes": report.notes,
    }


def _show(report: "Report") -> None:
    for title, found in ("Samples", report.train), ("Validation", report.val):
        if found and found.samples:
            _show_set(title, found)
    for note in report.notes:
        print(f"note: {note}")
    problems = sorted(report.problems, key=lambda problem: not problem.stops_training)
    for problem in problems[:_PROBLEMS_SHOWN]:
        print(f"{'error' if problem.stops_training else 'warning'}: {redact(str(problem))}")
    if more := len(problems[_PROBLEMS_SHOWN:]):
        print(f"--json lists these and {more:,} more.")
    print(f"Training would {'' if report.training_would_start else 'not '}start.")


def _show_set(title: str, found: "SetReport") -> None:
    stored = f" in {found.shards:,} shard{'' if found.shards == 1 else 's'}, "
    stored += f"{found.image_bytes / 1e6:,.1f} MB"
    lines = {title: f"{found.samples:,}{stored if found.shards else ''}"}
    if (counts := found.class_counts) and not found.boxes:
        rarest, commonest = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
        lines["  classes"] = f"{len(counts):,}, from the {found.labels_from}"
        lines["  balance"] = (
            f"{counts[rarest]:,} samples in each class"
            if rarest == commonest
            else (
                f"{counts[rarest]:,} samples (class {rarest}) to {counts[commonest]:,} "
                f"(class {commonest}), median {statistics.median_low(counts.values()):,}"
            )
        )
    if found.fields:
        lines["  fields"] = ", ".join(f"{name} {count:,}" for name, count in found.fields.items())
    if (pictures := found.pictures) and pictures.width and pictures.height:
        kinds = ", ".join(f"{kind} {count:,}" for kind, count in pictures.kinds.items())
        lines["  decoded"] = f"{pictures.tried:,} tried: {kinds}"
        for side, spread in ("width", pictures.width), ("height", pictures.height):
            lines[f"  {side}"] = f"{spread.min:,} to {spread.max:,}, median {spread.median:,}"
    for name, text in lines.items():
        print(f"{name:12}{text}")
    if found.masks:
        _show_masks(found.masks)
    if found.boxes:
        _show_boxes(found.boxes, found.class_counts)
    if found.captions:
        _show_captions(found.captions)


def _show_captions(found: "CaptionReport") -> None:
    cut = "Give a run's flags to count those that are too long."
    if found.overlong is not None:
        cut = f"{found.overlong:,} captions are cut to {found.context} tokens."
    print(
        f"{'  captions':12}{found.captions:,} for {found.images:,} images, as in {found.example!r}"
    )
    print(f"{'':12}{found.several:,} images have several, and {found.empty:,} have none. {cut}")


def _show_boxes(boxes: "BoxReport", counts: dict[str, int]) -> None:
    kinds = {
        "images with none": boxes.empty_images,
        "crowds": boxes.crowds,
        "difficult": boxes.difficult,
        "without area": boxes.without_area,
        "past the edge": boxes.past_the_edge,
    }
    odd = "".join(f"; {kind} {count:,}" for kind, count in kinds.items() if count)
    print(f"{'  boxes':12}{boxes.count:,}, and up to {boxes.most_in_an_image:,} in an image{odd}")
    names, half = list(counts), _CLASSES_SHOWN // 2
    if hidden := len(names[_CLASSES_SHOWN:]):
        names.sort(key=counts.__getitem__, reverse=True)
        names = names[:half] + names[-half:]
    for name in names:
        print(f"{counts[name]:19,}  {boxes.class_ids[name]} {name}")
    _mention_hidden(hidden)


def _show_masks(masks: "MaskReport") -> None:
    print(f"{'  masks':12}{masks.scanned:,} scanned. Each class's share of the pixels:")
    rows, half = masks.classes, _CLASSES_SHOWN // 2
    if hidden := len(rows[_CLASSES_SHOWN:]):
        rows = sorted(rows, key=lambda row: -row["fraction"])
        rows = rows[:half] + rows[-half:]
    for row in rows:
        name = "" if row["name"] == str(row["id"]) else row["name"]
        print(f"{row['fraction']:19.3%}  {row['id']} {name}".rstrip())
    print(f"{masks.ignored:19.3%}  ignored")
    _mention_hidden(hidden)


def _mention_hidden(hidden: int) -> None:
    if hidden:
        print(
            f"{'':12}These are the commonest and the rarest. --json has the other {hidden:,} too."
        )
