"""Properties of the parsers that we wrote. tests/data/test_scan.py has those of tars."""

import csv
import io
import json
import os
from contextlib import suppress

import pytest
import yaml
from braceexpand import braceexpand
from hypothesis import given, settings
from hypothesis import strategies as st

from vitscale import UserError
from vitscale.config import Config, load_config, to_yaml
from vitscale.config.loading import read_recipe
from vitscale.data.io.locating import expand_braces
from vitscale.data.io.paths import LocalPath
from vitscale.data.labels.join import Lookup, NoLabel
from vitscale.data.labels.tables import ColumnChoice, read_table
from vitscale.store.json_files import parse_json

many = settings(max_examples=int(os.environ.get("PARSER_EXAMPLES", 200)))


def joined(*pieces, most=14):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "file"


@many
@given(
    joined(
        "{",
        "}",
        ",",
        "a",
        "/",
        "..",
        "3",
        "-",
        "{a,b}",
        "{1..3}",
        "{08..12..2}",
        "{Z..a}",
        "{1..-1}",
        most=9,
    )
)
def test_braces_are_counted_exactly_before_they_are_expanded(pattern):
    try:
        expected = list(braceexpand(pattern, escape=False))
    except ValueError:
        with pytest.raises(UserError, match="don't pair up"):
            expand_braces(pattern)
        return
    assert expand_braces(pattern, most=len(expected)) == expected
    with pytest.raises(UserError, match="names more than"):
        expand_braces(pattern, most=len(expected) - 1)


names = st.text("abcé _-,;'.", min_size=1, max_size=8).map(lambda middle: f"x{middle}x")


@many
@given(
    st.dictionaries(names, names, min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.booleans(),
)
def test_a_table_that_csv_wrote_gives_its_labels(
    file, labels, separator, quoting, end, label_first
):
    text = io.StringIO()
    rows = [("File", "Label"), *((f"{name}.jpg", label) for name, label in labels.items())]
    writer = csv.writer(text, delimiter=separator, quoting=quoting, lineterminator=end)
    writer.writerows(row[::-1] if label_first else row for row in rows)
    file.write_bytes(text.getvalue().encode())
    lookup = Lookup(read_table(LocalPath(file), ColumnChoice()), "table")
    assert lookup.join(("shard", f"{name}.jpg") for name in labels) == list(labels.values())


@many
@given(
    joined(
        "a.jpg",
        "b.jpg",
        "1",
        "cat",
        "label",
        "file",
        ",",
        ";",
        "\t",
        " ",
        '"',
        "\n",
        "\r",
        "#",
        "\0",
        most=24,
    )
)
def test_any_text_is_a_table_or_gets_a_message(file, text):
    file.write_bytes(text.encode())
    with suppress(UserError):
        lookup = Lookup(read_table(LocalPath(file), ColumnChoice()), "table")
        (label,) = lookup.join([("shard", "a.jpg")])
        assert isinstance(label, NoLabel) or set(label) <= set(text) | {"\n"}


@many
@given(
    joined(
        *(
            "optim",
            "lr",
            "data",
            "mean",
            "about",
            "extends",
            "plugins",
            "demo",
            "1",
            "null",
        ),
        *(
            ": ",
            "\n",
            "  ",
            "- ",
            "[",
            "]",
            "{",
            "}",
            ", ",
            "&a ",
            "*a",
            "<<",
            "? ",
            "!!set ",
            "!!int ",
        ),
        *("!!binary ", "!!timestamp ", "!!bool ", "2026-13-01", "'", "---\n"),
    )
)
def test_any_text_is_a_recipe_or_gets_a_message(file, text):
    file.write_text(text)
    with suppress(UserError):
        assert isinstance(load_config([str(file)], demo=False), Config)


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.sampled_from([10**30, 10**400])
    | st.floats()
    | st.sampled_from(["", "1ep", "5%", "1e400ep", "3x", "auto", "2min", "²", "1-2"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=4,
)
SETTINGS = [name for name, _ in Config.settings() if name not in ("plugins", "output")]


@many
@given(st.sampled_from(SETTINGS), values)
def test_any_value_gets_a_message_or_survives_being_saved(file, name, value):
    file.write_text(yaml.safe_dump({name: value}))
    try:
        config = load_config([str(file)], demo=False)
    except UserError:
        return
    file.write_text(saved := to_yaml(config))
    assert to_yaml(load_config([str(file)], demo=False)) == saved


@given(st.integers(1, 60), st.sampled_from([("[", "]"), ('{"a": ', "}")]))
def test_nesting_is_read_up_to_its_limit(file, levels, brackets):
    text = '{"about": {"a": ' + brackets[0] * levels + "1" + brackets[1] * levels + "}}"
    file.write_text(text)
    if levels + 2 <= 32:
        assert (
            parse_json(text.encode()) == {"about": read_recipe(str(file)).about} == json.loads(text)
        )
        return
    with pytest.raises(ValueError, match="nested deeper"):
        parse_json(text.encode())
    with pytest.raises(UserError, match="nested deeper"):
        read_recipe(str(file))
