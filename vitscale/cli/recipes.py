"""`vitscale recipes` lists the shipped recipes, or prints one."""

from collections.abc import Sequence

import yaml
from rich.console import Console
from rich.table import Table

from vitscale.cli.parser import Parser
from vitscale.config.loading import read_recipe, shipped_recipes, to_sections
from vitscale.store.json_files import as_json


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="Print this recipe's settings.")
    parser.add_argument("--json", action="store_true", help="List them as JSON.")
    options = parser.parse(args)
    if options["name"]:
        recipe = read_recipe(options["name"])
        settings = {k: v for _, layer in recipe.layers for k, v in layer.items()}
        content = {"about": recipe.about, **to_sections(settings)}
        print(yaml.safe_dump(content, sort_keys=False), end="")
        return

    recipes = [{"name": name, **read_recipe(name).about} for name in shipped_recipes()]
    if options["json"]:
        print(as_json(recipes))
        return
    table = Table(
        "Recipe", "What it is", "Source", "Published ImageNet top-1", box=None, pad_edge=False
    )
    keys = "name", "summary", "source", "published"
    for about in recipes:
        table.add_row(*(str(about.get(key, "")) for key in keys))
    Console(markup=False, highlight=False, width=200).print(table)
    print("\nNone of the published accuracies has been reproduced here.")
