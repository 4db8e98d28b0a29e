"""The benchmarks run, and report what they measured. No test here holds a speed to a target."""

import inspect
import json
import os
import pkgutil
import sys
import textwrap

import pytest
import torch
import yaml

from benchmarks.__main__ import BENCHMARKS
from benchmarks.accuracy import METHODS
from benchmarks.harness import EXPERIMENTS, RESULTS
from tests.support.processes import REPOSITORY, command


def benchmark(*words, **options):
    return command(sys.executable, "-m", "benchmarks", *words, cwd=REPOSITORY, **options)


def run_as_script(code, folder):
    """Run the code from a file, since the contenders' processes import the main module."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code))
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    result = command(sys.executable, script, env={"PYTHONPATH": path})
    assert result.returncode == 0, result.stdout
    return result.stdout


def test_each_name_is_listed_and_its_function_takes_its_flags():
    listed = benchmark("--help").stdout
    for name, entry in BENCHMARKS.items():
        assert f"\n  {name} " in listed
        function = pkgutil.resolve_name(f"benchmarks.{entry.function}")
        parameters = set(inspect.signature(function).parameters)
        assert ("work" in parameters) == bool(entry.result)
        assert parameters - {"work", "submit_flags"} == {flag.lstrip("-") for flag in entry.flags}


def test_each_experiment_has_a_method_and_a_saved_result():
    experiments = {f.stem: yaml.safe_load(f.read_text()) for f in EXPERIMENTS.glob("*.yaml")}
    assert {spec["method"] for spec in experiments.values()} == set(METHODS)
    for name, spec in experiments.items():
        assert (RESULTS / f"{spec.get('result', name)}.json").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="With a GPU it runs at full size.")
@pytest.mark.slow
@pytest.mark.timeout(1300)
def test_the_gpu_report_runs_at_toy_size(tmp_path):
    flags = "--output", tmp_path / "toy.json", "--minutes", 20
    result = benchmark("gpu-report", *flags, timeout=1200)
    assert result.returncode == 0, result.stdout

    results = json.loads((tmp_path / "toy.json").read_text())
    kinds = {group["kind"]: group["rows"] for group in results["groups"]}
    assert set(kinds) == {"tests", "levers", "run"}
    assert all(len(row["images_per_s"]) == 2 for row in kinds["levers"] + kinds["run"])

    report = (tmp_path / "toy.md").read_text()
    assert all(words in report for words in (" passed", "toy sizes", "Whole training steps"))
    levers = "no CUDA graphs", "no fused kernels", "flash attention", "recompute mlp", "FP8"
    assert all(f"| {lever} " in report for lever in levers)
    assert "Not reached" not in report


@pytest.mark.slow
def test_the_passes_and_the_bare_loop_run_at_toy_size(tmp_path):
    output, wanted = tmp_path / "toy.json", ("passes", "drop_path", "overhead")
    flags = "--size", "toy", "--output", output, "--only", *wanted
    result = benchmark("speed", *flags, timeout=380)
    assert result.returncode == 0, result.stdout

    kinds = {group["kind"]: group["rows"] for group in json.loads(output.read_text())["groups"]}
    assert set(kinds) == set(wanted)
    assert all(len(row["images_per_s"]) == 2 for kind in wanted[:2] for row in kinds[kind])
    ours, timms = kinds["drop_path"][:2]
    assert ours["activation_bytes"] < 0.6 * timms["activation_bytes"]
    assert ours["flops"] < 0.5 * timms["flops"]

    assert not benchmark("report", output).returncode
    assert all(words in (tmp_path / "toy.md").read_text() for words in ("`mlp`", "bare loop"))
    assert (tmp_path / "toy-ratios.png").stat().st_size


@pytest.mark.slow
def test_contenders_alternate_and_running_out_of_memory_is_a_result(tmp_path):
    code = """
        import functools, json, os, time, torch
        from benchmarks.turns import alternate

        def prepare(size):
            def turn(_):
                torch.empty(size, dtype=torch.uint8)
                return {"images_per_s": time.monotonic(), "process": os.getpid()}
            return turn

        if __name__ == "__main__":
            print(json.dumps(alternate([functools.partial(prepare, n) for n in (1, 2**60, 1)], 3)))
    """
    first, greedy, last = json.loads(run_as_script(code, tmp_path).splitlines()[-1])
    assert greedy == {"failure": "out of memory"}
    assert first["process"] != last["process"]
    moments = zip(first["images_per_s"], last["images_per_s"], strict=True)
    assert [a < b for a, b in moments] == [False, True, False]


@pytest.mark.slow
def test_sliced_turns_overlap_and_each_clock_counts_only_its_own_slices(tmp_path):
    code = """
        import json, time
        from benchmarks.turns import alternate

        def prepare():
            def turn(clock):
                began, own = time.monotonic(), clock()
                while clock() - own < 0.5:
                    time.sleep(0.001)
                return {"images_per_s": 1, "began": began, "ended": time.monotonic()}
            return turn

        if __name__ == "__main__":
            print(json.dumps(alternate([prepare, prepare], 1, in_slices=True)))
    """
    rows = json.loads(run_as_script(code, tmp_path).splitlines()[-1])
    began, ended = ([row[moment] for row in rows] for moment in ("began", "ended"))
    assert max(began) < min(ended)
    assert max(ended) - min(began) > 0.95


def test_the_report_compares_the_best_of_each_side(tmp_path):
    def case(library, compiled, rates, megabytes, recompute="none"):
        work = {"micro_batch_size": 1, "drop_path": 0, "attention": "auto", "flops": 1}
        memory = {"activation_bytes": megabytes << 20, "predicted_activation_bytes": None}
        own = {"library": library, "compiled": compiled, "recompute": recompute}
        return own | work | memory | {"images_per_s": rates, "peak_bytes": 0}

    rows = [
        case("vitscale", "no", [10, 22, 12], 100),
        case("vitscale", "no", [9, 18, 9], 70, "cheap"),
        case("timm", "no", [5, 10, 5], 120),
        case("timm", "by block", [10, 20, 10], 100),
        case("timm", "whole", [], 0) | {"failure": "out of memory"},
    ]
    machine = {"cpu": "some", "cores": 2, "memory_gib": 8, "gpus": []}
    results = {"format_version": 1, "hardware": machine, "versions": {}, "peak_flops": 100}
    results["groups"] = [{"kind": "passes", "subject": "B/16", "rows": rows}]
    (tmp_path / "speed.json").write_text(json.dumps(results))
    assert not benchmark("report", tmp_path / "speed.json").returncode

    report = (tmp_path / "speed.md").read_text()
    assert "| Speed, no drop path | B/16 | 1.10 (1.00 to 1.20) |" in report
    assert "`cheap` against no checkpointing | B/16 | 0.70 |" in report
    assert "| timm, compiled whole | out of memory |" in report
