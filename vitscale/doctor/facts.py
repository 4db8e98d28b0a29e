"""What one rank finds on its machine."""

import os
import platform
import shutil
import socket
import sysconfig
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

import vitscale
from vitscale.config import Config
from vitscale.config.layout import precision_of
from vitscale.data.loader import default_workers
from vitscale.errors import UserError
from vitscale.files import cache_folder
from vitscale.launcher import cpus_per_rank
from vitscale.model.attention import kernel_in_use
from vitscale.training.devices import device_name, total_memory

_PACKAGES = ("torch", "deepspeed", "timm", "pillow", "submitit")


@dataclass(frozen=True)
class Facts:
    host: str
    versions: dict[str, str]
    device: str
    on_gpu: bool
    gpus_on_host: int  # that the driver has, whether or not torch can use them
    memory_bytes: int
    free_bytes: int
    precision: str
    has_bf16: bool
    kernel: str | None  # None: the model has no attention, or see `errors`
    cpus: int
    workers: int
    free_shared_bytes: int
    compiler_lacks: str | None
    errors: list[str]  # that a run would meet


def gather_facts(config: Config, device: torch.device) -> Facts:
    on_gpu, errors, kernel = device.type == "cuda", [], None
    precision = precision_of(config.ds_config, on_gpu)
    try:
        if not config.model.is_resnet:
            kernel = kernel_in_use(config.model, device, precision)
    except UserError as error:
        errors.append(str(error))
    try:
        tempfile.TemporaryFile(dir=cache_folder("")).close()
    except (UserError, OSError) as error:
        errors.append(f"The index can't be cached (see VITSCALE_CACHE): {error}")
    return Facts(
        host=socket.gethostname(),
        versions=_versions(on_gpu),
        device=device_name(device),
        on_gpu=on_gpu,
        gpus_on_host=torch.cuda.device_count() or len(list(Path("/dev").glob("nvidia[0-9]*"))),
        memory_bytes=total_memory(device),
        free_bytes=torch.cuda.mem_get_info(device)[0] if on_gpu else total_memory(device),
        precision=precision,
        has_bf16=not on_gpu or torch.cuda.is_bf16_supported(including_emulation=False),
        kernel=kernel,
        cpus=cpus_per_rank(),
        workers=default_workers(device) if config.data.workers is None else config.data.workers,
        free_shared_bytes=shutil.disk_usage("/dev/shm").free,
        compiler_lacks=_compiler_lacks(on_gpu) if config.train.compiles(on_gpu) else None,
        errors=errors,
    )


def _versions(on_gpu: bool) -> dict[str, str]:
    versions = {"vitscale": vitscale.__version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in _PACKAGES}
    if on_gpu:
        versions["cuda"] = str(torch.version.cuda)
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def _compiler_lacks(on_gpu: bool) -> str | None:
    """Triton builds its launcher in C, and on a CPU the kernels themselves are C++."""
    variable, usual = ("CC", ["gcc", "clang"]) if on_gpu else ("CXX", ["g++"])
    names = [os.environ[variable]] if variable in os.environ else usual
    if not any(map(shutil.which, names)):
        return f"the compiler {names[0]}"
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return None if headers.exists() else f"Python's headers ({headers})"
