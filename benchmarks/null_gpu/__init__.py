"""The null GPU: the real CUDA path, on a driver whose kernels do nothing."""

import os
import re
import subprocess
import sysconfig
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).resolve().parent

_SITE = Path(sysconfig.get_path("purelib"))
_HEADERS = _SITE / "nvidia/cu13/include", _SITE / "triton/backends/nvidia/include"
_LIBRARIES = "c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc"
_CUDA_NAME = r"\b(?:cuda(?!GetError)[A-Z]|cublas|cu[A-Z]|__cuda(?:Register|Unreg|GetK|Init))\w+"


def is_available() -> bool:
    """Return whether torch is a build for CUDA 13. The null GPU needs that, and gcc."""
    return all(folder.is_dir() for folder in _HEADERS)


def environment(ranks: int | None) -> dict[str, str]:
    """Return the variables under which a Python process runs on the null GPU.

    With `ranks`, the process is rank 0 of so many, and only counts. Without, it computes values
    and looks for races, and any other ranks are real ones.
    """
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    folder = cache / "vitscale" / f"null-gpu-{version('torch')}"
    return {
        "LD_PRELOAD": str(_build(folder)),
        "PYTHONPATH": os.pathsep.join(map(str, [HERE / "site", HERE.parents[1], HERE.parent])),
        "NULL_GPU_RANKS": str(ranks or ""),
        "TRITON_INTERPRET": "0" if ranks else "1",
        "DS_ACCELERATOR": "cuda",
        "CUDA_VISIBLE_DEVICES": "0",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_LIBCUDA_PATH": str(folder),
        # Autotuning here takes the first candidate, so a real GPU must not share the caches.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / ("inductor" if ranks else "interpreted")),
        "TRITON_CACHE_DIR": str(folder / "triton"),
    }


def _build(folder: Path) -> Path:
    """Compile driver.c, and an empty function for every other CUDA call of torch and Triton."""
    folder.mkdir(parents=True, exist_ok=True)
    source, library = HERE / "driver.c", folder / "libcuda.so.1"
    with FileLock(folder / "lock"):
        if library.exists() and library.stat().st_mtime > source.stat().st_mtime:
            return library
        importers = [_SITE / "torch" / "lib" / f"lib{name}.so" for name in _LIBRARIES]
        imported = subprocess.check_output(["nm", "-Du", *importers], text=True)
        imported += (_SITE / "triton/backends/nvidia/driver.c").read_text()
        names = sorted(set(re.findall(_CUDA_NAME, imported)))
        rest = folder / "rest.c"
        rest.write_text(
            "".join(f"__attribute__((weak)) long {n}() {{ return 0; }}\n" for n in names)
        )
        flags = ["-O2", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
        includes = [f"-I{headers}" for headers in _HEADERS]
        subprocess.run(["gcc", *flags, *includes, source, rest, "-o", library], check=True)
    return library
