"""Writing one safetensors file."""

import errno
import os
import re
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vitscale.files import make_durable


def write_tensor_file(
    path: Path, tensors: dict[str, Tensor], about: dict[str, str] | None = None
) -> None:
    """It copies nothing and releases the GIL, so it can run beside training. Raises OSError."""
    try:
        save_file(tensors, path, metadata={"format": "pt", **(about or {})})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        number = int(code[1]) if code else errno.EIO
        raise OSError(number, os.strerror(number)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read
    make_durable(path)
