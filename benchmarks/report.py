"""Turn results into a Markdown report with plots, beside their JSON file."""

import argparse
import json
from functools import partial
from pathlib import Path

from harness import RESULTS
from reporting import plots, sections
from reporting.rows import groups
from reporting.targets import ratios
from results_file import FORMAT_VERSION


def write_report(source: Path) -> Path:
    results = json.loads(source.read_bytes())
    if results.get("format_version") != FORMAT_VERSION:
        raise SystemExit(f"{source} is not from this version of speed.py or scaling.py.")
    measured = ratios(results)

    def picture(name: str, has_data: object, draw: partial) -> str:
        if not has_data:
            return ""
        path = source.with_name(f"{source.stem}-{name}.png")
        draw(path)
        return f"![{name}]({path.name})"

    scaled = [rows for _, rows in groups(results, "layouts", "scaling")]
    has_scaling = any(len({row["ranks"] for row in rows}) > 1 for rows in scaled)
    parts = [
        f"# Speed and memory\n\n{_setting(results, source)}",
        sections.targets(measured),
        picture("ratios", measured, partial(plots.plot_ratios, measured)),
        sections.levers(results),
        sections.passes(results, "passes", "Forward and backward"),
        picture("memory", any(groups(results, "passes")), partial(plots.plot_trade_off, results)),
        sections.passes(results, "drop_path", "Forward and backward, with drop path"),
        sections.steps(results),
        sections.scaling(results),
        picture("scaling", has_scaling, partial(plots.plot_scaling, results)),
        sections.index(results),
    ]
    report = source.with_suffix(".md")
    report.write_text("\n\n".join(filter(None, parts)) + "\n")
    return report


def _setting(results: dict, source: Path) -> str:
    hardware = results["hardware"]
    gpus = f"{len(hardware['gpus'])} x {hardware['gpus'][0]}" if hardware["gpus"] else "no GPU"
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [
        f"From `{source.name}`, by `benchmarks/report.py`. docs/benchmarks.md has the methods.",
        "A figure is the median of its repeats, with their range in brackets.",
        f"\nMachine: {hardware['cores']} cores of {hardware['cpu']}, {hardware['memory_gib']} GiB, "
        f"{gpus}. Versions: {versions}.",
    ]
    if peak := results.get("peak_flops"):
        lines.append(f"Utilisation is a share of {peak / 1e9:,.0f} GFLOP/s.")
    if results.get("size") == "toy":
        lines.append("\n**These are toy sizes, which only show that the benchmarks run.**")
    for _, (row,) in groups(results, "tests"):
        lines.append(f"\nThe tests in `tests/gpu`: {row['summary']}.")
    lines += [f"\n{note}" for note in results.get("notes", ())]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="Default: all in benchmarks/results.")
    shipped = [*RESULTS.glob("speed-*.json"), *RESULTS.glob("scaling-*.json")]
    for source in parser.parse_args().files or sorted(shipped):
        print(f"Wrote {write_report(source)}")


if __name__ == "__main__":
    main()
