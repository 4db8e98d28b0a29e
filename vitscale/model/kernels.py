"""The Triton kernels behind `operators`, whose plain torch versions say what each computes.

Each reads its inputs once. Sums over rows are made in parts and then added in a fixed order, with
no atomics, so the results are deterministic. Only a GPU imports this file.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_NORM_PROGRAMS = 528  # This is four for each of an H100's multiprocessors.
_NORM_TILE = 2048  # A program holds this many numbers of each tensor, unless a row has more.
_TILE_ROWS, _TILE_COLUMNS = 128, 64


def norm_backward(
    grad_output: Tensor,
    normalised: Tensor,
    rstd: Tensor,
    weight: Tensor,
    grad_sum: Tensor,
    low: bool,
) -> list[Tensor]:
    rows, width = grad_output.shape
    columns = triton.next_power_of_2(width)
    at_once = max(1, _NORM_TILE // columns)
    programs = min(_NORM_PROGRAMS, triton.cdiv(rows, 8 * at_once))
    grad_input = grad_sum.new_empty(rows, width)
    rounded = [grad_output.new_empty(rows, width)] if low else []
    sums = rstd.new_empty(programs, 3, width)
    _norm_backward[(programs,)](
        *(tensor.contiguous() for tensor in (grad_output, normalised, rstd, weight, grad_sum)),
        *(grad_input, rounded[0] if low else None, sums, rows, width, at_once, columns),
        num_warps=min(16, at_once * columns // 256),
    )
    return [grad_input, sums.sum(dim=0), *rounded]


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(  # type: ignore[no-untyped-def]
    in_gradient,
    in_normalised,
    in_rstd,
    in_weight,
    in_grad_sum,
    out_gradient,
    out_rounded,
    out_sums,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    column = tl.arange(0, COLUMNS)
    weight = tl.load(in_weight + column, column < WIDTH, 0.0).to(tl.float32)[None, :]
    grad_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad_shift = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        at, inside = row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH)
        gradient = tl.load(in_gradient + at, inside, 0.0).to(tl.float32)
        normalised = tl.load(in_normalised + at, inside, 0.0).to(tl.float32)
        grad_sum = tl.load(in_grad_sum + at, inside, 0.0).to(tl.float32)
        rstd = tl.load(in_rstd + row, row < rows, 0.0)

        scaled = gradient * weight
        mean = tl.sum(scaled, axis=1)[:, None] / WIDTH
        along = tl.sum(scaled * normalised, axis=1)[:, None] / WIDTH
        grad_input = grad_sum + rstd * (scaled - mean - normalised * along)
        tl.store(out_gradient + at, grad_input, inside)
        if out_rounded is not None:
            tl.store(out_rounded + at, grad_input, inside)
        grad_weight += gradient * normalised
        grad_bias += gradient
        grad_shift += grad_sum
    sums_at = tl.program_id(0) * 3 * WIDTH + column
    tl.store(out_sums + sums_at, tl.sum(grad_weight, axis=0), column < WIDTH)
    tl.store(out_sums + sums_at + WIDTH, tl.sum(grad_bias, axis=0), column < WIDTH)
    tl.store(out_sums + sums_at + 2 * WIDTH, tl.sum(grad_shift, axis=0), column < WIDTH)


def gelu_backward(gradient: Tensor, hidden: Tensor, kind: str) -> list[Tensor]:
    result = gradient.new_empty(gradient.shape)
    return [result, *_over_tiles(gradient, hidden, kind, None, result, None, sums=True)]


def to_fp8(
    gradient: Tensor | None, x: Tensor | None, gelu: str | None, scale: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    like = x if gradient is None else gradient
    assert like is not None
    rows, width = like.shape
    by_rows = like.new_empty(rows, width, dtype=dtype)
    by_columns = like.new_empty(width, -(-rows // 16) * 16, dtype=dtype)
    sums = _over_tiles(gradient, x, gelu, scale, by_rows, by_columns, sums=gradient is not None)
    return [by_rows, by_columns, *sums]


def _over_tiles(
    gradient: Tensor | None,
    x: Tensor | None,
    gelu: str | None,
    scale: Tensor | None,
    by_rows: Tensor,
    by_columns: Tensor | None,
    sums: bool,
) -> list[Tensor]:
    """Fill `by_rows` and `by_columns` tile by tile. If `sums`, return the sum over the rows."""
    rows, width = by_rows.shape
    down, across = triton.cdiv(rows, _TILE_ROWS), triton.cdiv(width, _TILE_COLUMNS)
    parts = by_rows.new_empty(down, width, dtype=torch.float32) if sums else None
    _tile[(down * across,)](
        *(None if tensor is None else tensor.contiguous() for tensor in (gradient, x, scale)),
        *(by_rows, by_columns, parts, rows, -(-rows // 16) * 16, width, gelu),
        *(torch.finfo(by_rows.dtype).max, _TILE_ROWS, _TILE_COLUMNS),
        num_warps=8,
    )
    return [] if parts is None else [parts.sum(dim=0)]


@triton.jit(do_not_specialize=["rows"])
def _tile(  # type: ignore[no-untyped-def]
    in_gradient,
    in_x,
    in_scale,
    out_rows,
    out_columns,
    out_sums,
    rows,
    padded_rows,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    band = (tl.program_id(0) // across).to(tl.int64)
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across) * COLUMNS + tl.arange(0, COLUMNS)
    at, inside = row * WIDTH + column[None, :], (row < rows) & (column[None, :] < WIDTH)

    if in_gradient is None:
        value = tl.load(in_x + at, inside, 0.0).to(tl.float32)
        if GELU is not None:
            value *= _gate(value, GELU)[0]
    else:
        value = tl.load(in_gradient + at, inside, 0.0).to(tl.float32)
        if GELU is not None:
            x = tl.load(in_x + at, inside, 0.0).to(tl.float32)
            gate, slope = _gate(x, GELU)
            value *= gate + x * slope
        tl.store(out_sums + band * WIDTH + column, tl.sum(value, axis=0), column < WIDTH)

    if in_scale is not None:
        value = tl.clamp(value * tl.load(in_scale), -LARGEST, LARGEST, tl.PropagateNan.ALL)
    value = value.to(out_rows.dtype.element_ty)
    tl.store(out_rows + at, value, inside)
    if out_columns is not None:  # The rows that pad it were loaded as zeros.
        at = column[None, :].to(tl.int64) * padded_rows + row
        tl.store(out_columns + at, value, (row < padded_rows) & (column[None, :] < WIDTH))


@triton.jit
def _gate(x, GELU: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the gate and its derivative. Each kind of GELU is x times a gate."""
    if GELU == "exact":
        gate = 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif GELU == "tanh":
        gate = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = gate * (1 - gate) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        gate = tl.sigmoid(1.702 * x)
        slope = gate * (1 - gate) * 1.702
    return gate, slope
