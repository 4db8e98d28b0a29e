"""Check that the manual's links resolve, and that the commands and settings it shows exist."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.commands import succeed
from tests.support.processes import REPOSITORY, command
from vitscale.cli import COMMANDS
from vitscale.config import load_config
from vitscale.config.plugins import described_settings
from vitscale.config.slurm import SlurmConfig

DOCS = REPOSITORY / "docs"
PAGES = [*sorted(REPOSITORY.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")


def prose(page: Path) -> str:
    """Return the page without its code blocks, where a `#` begins a comment and not a heading."""
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    titles = [re.sub(r"]\(.*?\)", "", heading) for heading in headings]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def relative_links(page: Path) -> list[tuple[Path, str]]:
    """Return the file and the anchor of each link or picture that isn't a URL."""
    links = re.findall(r"]\(([^)#:]*)#?([^):]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_links_lead_somewhere(page):
    for target, anchor in relative_links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_contents_list_every_page():
    contents = DOCS / "README.md"
    listed = {target for target, _ in relative_links(contents)}
    assert listed == {page.resolve() for page in DOCS.rglob("*.md") if page != contents}


def test_the_commands_that_are_shown_exist():
    scripts = "\n".join(re.findall(r"(?s)```sh\n(.*?)```", MANUAL))
    assert set(re.findall(r"(?m)^[^#\n]*?\bvitscale (\w+)", scripts)) <= set(COMMANDS)
    for script in re.findall(r"\b(?:launch|benchmarks|docs)/\w+\.py", MANUAL):
        assert (REPOSITORY / script).is_file()


def test_the_benchmarks_that_are_shown_exist():
    listing = command(sys.executable, "-m", "benchmarks", "--help", cwd=REPOSITORY).stdout
    shown = set(re.findall(r"python -m benchmarks (\w[\w-]*)", MANUAL))
    assert shown
    assert shown <= set(re.findall(r"(?m)^  (\w[\w-]*) ", listing))
    for name in re.findall(r"python -m benchmarks accuracy ([\w-]+)", MANUAL):
        assert (REPOSITORY / "benchmarks" / "experiments" / f"{name}.yaml").is_file()


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_shown_and_has_the_flags_that_are_shown(name):
    examples = re.findall(rf"(?:vitscale |launch/){name}\b([^`#\n]*)", MANUAL)
    assert examples
    examples = [each for each in examples if "--plugins" not in each]  # it brings flags of its own
    known = re.findall(r"--[\w.]+", succeed(name, "--help"))
    assert set(re.findall(r"--[\w.]+\w(?= |$)", " ".join(examples))) <= set(known)


def test_the_settings_that_are_named_exist():
    # Plug-ins bring their own settings, and the changelog may name ones that are gone.
    pages = [page for page in PAGES if page.name not in ("plugins.md", "CHANGELOG.md")]
    text = "\n".join(page.read_text() for page in pages)
    known = {*described_settings(), *(f"slurm.{name}" for name, _ in SlurmConfig.settings())}
    sections = "|".join({name.partition(".")[0] for name in known if "." in name})
    named = set(re.findall(rf"(?:--|`)((?:{sections})\.\w+)(?=[ `:])", text))
    files = {name for name in named if name.endswith((".json", ".png", ".py", ".safetensors"))}
    model_attributes = {"model.transform", "model.config", "model.card", "model.text"}
    assert named - files - model_attributes <= known


def test_the_recipes_that_are_shown_load(tmp_path):
    recipes = re.findall(r"(?s)```yaml\n(.*?)```", MANUAL)
    assert recipes
    for text in recipes:
        (tmp_path / "recipe.yaml").write_text(text)
        load_config([str(tmp_path / "recipe.yaml")], {}, demo=False)
