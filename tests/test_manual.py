"""The manual's links and flags are real."""

import re

import pytest

from tests.support.commands import succeed
from tests.support.processes import REPOSITORY
from vitscale.cli import COMMANDS

PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted((REPOSITORY / "docs").glob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_shown_and_has_the_flags_that_are_shown(name):
    manual = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    examples = re.findall(rf"(?:vitscale |launch/){name}\b([^`#\n]*)", manual)
    assert examples
    examples = [each for each in examples if "--plugins" not in each]  # it brings flags of its own
    known = re.findall(r"--[\w.]+", succeed(name, "--help"))
    assert set(re.findall(r"--[\w.]+\w(?= |$)", " ".join(examples))) <= set(known)
