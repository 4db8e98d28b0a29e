"""The MLP's two matmuls that give its hidden layer, in Triton, each with GELU's step inside.

The hidden layer is a block's largest tensor. These kernels finish each tile while it is still in
registers, which saves a pass over it in each direction. They load tiles by Hopper's copy engine.

`operators` says what they compute. Only a GPU imports this file.
"""

# mypy: allow-untyped-defs, allow-untyped-calls

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vitscale.model.kernels import gelu_gate

_ROWS, _COLUMNS, _STEP = 128, 128, 64
# Two programs then fit on a multiprocessor, so one multiplies while the other finishes its tile.
_FORWARD = {"num_warps": 8, "num_stages": 3, "maxnreg": 128}
_BACKWARD = {"num_warps": 8, "num_stages": 3, "maxnreg": 128}


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor, kind: str) -> list[Tensor]:
    (rows, width), hidden = x.shape, weight.shape[0]
    activated, slope = x.new_empty(rows, hidden), x.new_empty(rows, hidden)
    _forward[(triton.cdiv(rows, _ROWS) * (hidden // _COLUMNS),)](
        *(_tiles(x, _ROWS, _STEP), _tiles(weight, _COLUMNS, _STEP), bias),
        *(_tiles(result, _ROWS, _COLUMNS // 2) for result in (activated, slope)),
        *(width, hidden, kind, _ROWS, _COLUMNS, _STEP),
        **_FORWARD,
    )
    return [activated, slope]


def hidden_gradient(gradient: Tensor, weight: Tensor, slope: Tensor) -> list[Tensor]:
    (rows, width), hidden = gradient.shape, weight.shape[1]
    result, bands = slope.new_empty(rows, hidden), triton.cdiv(rows, _ROWS)
    sums = slope.new_empty(bands, hidden, dtype=torch.float32)
    _backward[(bands * (hidden // _COLUMNS),)](
        *(_tiles(gradient, _ROWS, _STEP), _tiles(weight, _STEP, _COLUMNS)),
        *(_tiles(tensor, _ROWS, _COLUMNS // 2) for tensor in (slope, result)),
        *(sums, width, hidden, _ROWS, _COLUMNS, _STEP),
        **_BACKWARD,
    )
    return [result, sums.sum(dim=0)]


def _tiles(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """Describe a matrix to the copy engine. Past its edges, that reads zeros and writes nothing."""
    return TensorDescriptor.from_tensor(matrix.contiguous(), [rows, columns])


@triton.jit
def _forward(
    in_x,
    in_weight,
    in_bias,
    out_activated,
    out_slope,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    band, column = _place(HIDDEN, COLUMNS)
    tile = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, STEP):
        tile = tl.dot(in_x.load([band * ROWS, first]), in_weight.load([column, first]).T, tile)
    halves = _halves(tile, ROWS, COLUMNS)
    for half in tl.static_range(2):
        left = column + half * (COLUMNS // 2)
        bias = tl.load(in_bias + left + tl.arange(0, COLUMNS // 2))
        x = halves[half] + bias.to(tl.float32)[None, :]
        gate, gate_slope = gelu_gate(x, GELU)
        out_slope.store([band * ROWS, left], (gate + x * gate_slope).to(tl.bfloat16))
        out_activated.store([band * ROWS, left], (x * gate).to(tl.bfloat16))


@triton.jit
def _backward(
    in_gradient,
    in_weight,
    in_slope,
    out_gradient,
    out_sums,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    band, column = _place(HIDDEN, COLUMNS)
    tile = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, STEP):
        tile = tl.dot(in_gradient.load([band * ROWS, first]), in_weight.load([first, column]), tile)
    halves = _halves(tile, ROWS, COLUMNS)
    for half in tl.static_range(2):
        left = column + half * (COLUMNS // 2)
        result = halves[half] * in_slope.load([band * ROWS, left]).to(tl.float32)
        sums_at = band * HIDDEN + left + tl.arange(0, COLUMNS // 2)
        tl.store(out_sums + sums_at, tl.sum(result, axis=0))
        out_gradient.store([band * ROWS, left], result.to(tl.bfloat16))


@triton.jit
def _place(HIDDEN: tl.constexpr, COLUMNS: tl.constexpr):
    """Return a program's band of rows, and its first column. Neighbours share a band."""
    across: tl.constexpr = HIDDEN // COLUMNS
    return tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS


@triton.jit
def _halves(tile, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Split a tile into its left and right halves, which are finished in turn to save registers."""
    return tl.split(tl.permute(tl.reshape(tile, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
