"""Runs Triton kernels on the host, with Triton's own interpreter, made exact and fast enough."""

from collections.abc import Callable
from copy import copy
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.runtime import interpreter

from null_gpu.launches import source_of

_NARROW = {
    tl.bfloat16: (torch.bfloat16, np.int16),
    tl.float8e4nv: (torch.float8_e4m3fn, np.int8),
    tl.float8e5: (torch.float8_e5m2, np.int8),
}
_LIBDEVICE = "erf exp exp2 expm1 floor ceil trunc fmod log log1p pow rsqrt sqrt tanh sin cos"
_LARGEST_BLOCK, _LARGEST_UNMASKED_BLOCK = 2**18, 4096


def run(kernel: Any, args: tuple[Any, ...], grid: Any) -> None:
    """Run one of Inductor's kernels, or with a `grid` one of vitscale's."""
    blocks = {}
    if isinstance(kernel, CachingAutotuner):
        config = _with_larger_blocks(kernel, args)
        (args, grid), blocks = kernel._interpret_args_grid(args, config), config.kwargs
        kernel = kernel.fn
    with np.errstate(all="ignore"):  # Lanes that are masked may hold anything.
        kernel.run(*args, grid=grid, warmup=False, **blocks)


def _with_larger_blocks(kernel: CachingAutotuner, args: tuple[Any, ...]) -> triton.Config:
    """Return a config with large blocks, since a program of any size costs as much Python."""
    config = copy(kernel.configs[0])
    sizes = dict(zip(kernel.triton_meta["signature"], args, strict=False))
    if config.kwargs.keys() <= {"XBLOCK", "R0_BLOCK"} and "XBLOCK" in config.kwargs:
        is_masked = "xmask = xindex < xnumel" in source_of(kernel)
        row = config.kwargs.get("R0_BLOCK") or triton.next_power_of_2(sizes.get("r0_numel", 1))
        most = min(_LARGEST_BLOCK // row, _LARGEST_BLOCK if is_masked else _LARGEST_UNMASKED_BLOCK)
        block = max(1, min(most, triton.next_power_of_2(sizes["xnumel"])))
        config.kwargs = config.kwargs | {"XBLOCK": block}
    return config


def install() -> None:
    # The arguments are already on the host.
    interpreter.GridExecutor._init_args_hst = lambda _, *arguments: arguments
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    _patch_language_once()
    _round_as_a_gpu_does()
    for name in [*_LIBDEVICE.split(), "isnan", "isinf", "signbit"]:
        setattr(triton_helpers.libdevice, name, _on_arrays(getattr(torch, name)))
    triton_helpers.libdevice.nearbyint = _on_arrays(torch.round)
    # These reductions would call Python for each element.
    triton_helpers.max2 = lambda x, axis: _on_arrays(lambda t: t.amax(_value(axis)))(x)
    triton_helpers.min2 = lambda x, axis: _on_arrays(lambda t: t.amin(_value(axis)))(x)
    triton_helpers.welford = _welford


def _patch_language_once() -> None:
    """Patch Triton's language once. The interpreter would do and undo it for every call."""
    patch, patched = interpreter._patch_lang, set()

    def once(function: Any) -> Any:
        if function.__module__.partition(".")[0] not in patched:
            patched.add(function.__module__.partition(".")[0])
            patch(function)
            tl.tensor.__index__ = lambda t: t.handle.data.item()  # Triton 3.6's needs an old NumPy.
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = once


def _round_as_a_gpu_does() -> None:
    """Fix the interpreter's casts, which truncate, and which take bf16 numbers for integers."""
    cast = interpreter.InterpreterBuilder.cast_impl

    def rounding(builder: Any, handle: Any, target: Any, *_: Any) -> Any:
        if narrow := _NARROW.get(handle.dtype.scalar):
            wide = torch.from_numpy(handle.data.view(narrow[1]).copy()).view(narrow[0]).float()
            handle = interpreter.TensorHandle(wide.numpy(), tl.float32)
        if narrow := _NARROW.get(target.scalar):
            rounded = torch.from_numpy(handle.data.astype(np.float32)).to(narrow[0])
            bits = rounded.view(torch.int16 if narrow[1] is np.int16 else torch.int8).numpy()
            unsigned = bits.view(interpreter._get_np_dtype(target.scalar))
            return interpreter.TensorHandle(unsigned, target.scalar)
        return cast(builder, handle, target)

    interpreter.InterpreterBuilder.cast_impl = rounding
    interpreter.InterpreterBuilder.create_fp_to_fp = rounding


def _on_arrays(function: Callable[..., torch.Tensor]) -> Callable[..., tl.tensor]:
    def on_blocks(*blocks: Any) -> tl.tensor:
        values = (torch.tensor(b.handle.data) if isinstance(b, tl.tensor) else b for b in blocks)
        result = function(*values).numpy()
        dtype = tl.int1 if result.dtype == bool else blocks[0].dtype
        is_scalar = not any(getattr(block, "shape", ()) for block in blocks) or not result.shape
        kind = dtype if is_scalar else tl.block_type(dtype, list(result.shape))
        return tl.tensor(interpreter.TensorHandle(np.atleast_1d(result), dtype), kind)

    return on_blocks


def _welford(mean: Any, squares: Any, weight: Any, axis: Any) -> tuple[Any, Any, Any]:
    total = tl.sum(weight, axis, keep_dims=True)
    centre = tl.sum(mean * weight, axis, keep_dims=True) / tl.maximum(total, 1.0)
    squares += weight * (mean - centre) * (mean - centre)
    return tl.sum(centre, axis), tl.sum(squares, axis), tl.sum(total, axis)


def _value(constant: Any) -> Any:
    return getattr(constant, "value", constant)
