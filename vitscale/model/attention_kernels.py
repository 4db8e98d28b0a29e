"""FlashAttention (Dao et al., arXiv 2205.14135) in Triton, for the short sequences of a ViT.

The vendors' kernels are made for thousands of tokens, and pad 257 to 384. These take the last
tokens in a tile of as few as 16, and a head of width 80 as two parts of 64 and 16. The backward
pass has one kernel for the queries and one for the keys and values, so it needs no atomics.

`operators` says what they compute. Only a GPU imports this file.
"""

# mypy: allow-untyped-defs, allow-untyped-calls

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 64  # Each program owns this many tokens of one head.
# The other tokens that a program takes in each step of its loop, and the steps that it loads ahead.
_FORWARD, _QUERY_GRADIENT, _KEY_GRADIENT = (64, 2), (64, 2), (32, 3)
_LOG2_E = tl.constexpr(1.4426950408889634)


def attention(qkv: Tensor, heads: int) -> list[Tensor]:
    batch, tokens, _ = qkv.shape
    q, k, v = qkv.contiguous().chunk(3, dim=2)
    output, log_sums = q.new_empty(q.shape), q.new_empty(batch, heads, tokens, dtype=torch.float32)
    _launch(_forward, _FORWARD, heads, q, k, v, output, log_sums)
    return [output, log_sums]


def attention_backward(
    gradient: Tensor, qkv: Tensor, output: Tensor, log_sums: Tensor
) -> list[Tensor]:
    (batch, heads, tokens), width = log_sums.shape, output.shape[2]
    inputs = *qkv.contiguous().chunk(3, dim=2), gradient.contiguous(), log_sums
    grad_qkv, means = qkv.new_empty(qkv.shape), torch.empty_like(log_sums)
    grad_q, grad_k, grad_v = grad_qkv.chunk(3, dim=2)
    sums = log_sums.new_empty(2, batch * triton.cdiv(tokens, _ROWS), width)
    _launch(_query_gradient, _QUERY_GRADIENT, heads, *inputs, output, means, grad_q, sums[0])
    _launch(_key_gradient, _KEY_GRADIENT, heads, *inputs, means, grad_k, grad_v, sums[1])
    return [grad_qkv, sums.sum(dim=1)]


def _launch(kernel: Any, tuning: tuple[int, int], heads: int, q: Tensor, *others: Tensor) -> None:
    (batch, tokens, width), (step, stages) = q.shape, tuning
    last_step = max(16, triton.next_power_of_2(tokens % step)) if tokens % step else 0
    sizes = tokens, heads, width // heads, _ROWS, step, last_step
    kernel[(batch * heads * triton.cdiv(tokens, _ROWS),)](q, *others, *sizes, num_stages=stages)


@triton.jit
def _forward(
    in_q,
    in_k,
    in_v,
    out_values,
    out_log_sums,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    LAST_STEP: tl.constexpr,
):
    width: tl.constexpr = HEADS * HEAD
    row, in_qkv, in_output, in_sums, _ = _place(TOKENS, HEADS, HEAD, ROWS)
    q = _load(in_q + in_qkv, row, 3 * width, HEAD, TOKENS)
    state = _zeros(ROWS, HEAD), tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    sources = in_k + in_qkv, in_v + in_qkv
    whole: tl.constexpr = TOKENS // STEP * STEP
    for first in range(0, whole, STEP):
        state = _forward_step(state, q, sources, first + tl.arange(0, STEP), width, HEAD, None)
    if LAST_STEP:
        last = whole + tl.arange(0, LAST_STEP)
        state = _forward_step(state, q, sources, last, width, HEAD, TOKENS)
    values, largest, total = state
    _store(out_values + in_output, row, _times(values, 1 / total[:, None]), width, HEAD, TOKENS)
    tl.store(out_log_sums + in_sums + row, (largest + tl.log2(total)) / _LOG2_E, row < TOKENS)


@triton.jit
def _forward_step(
    state, q, sources, key, WIDTH: tl.constexpr, HEAD: tl.constexpr, END: tl.constexpr
):
    """Add some keys to a running softmax, which is kept relative to its largest logit."""
    values, largest, total = state
    k = _load(sources[0], key, 3 * WIDTH, HEAD, END)
    v = _load(sources[1], key, 3 * WIDTH, HEAD, END)
    scale: tl.constexpr = _LOG2_E * HEAD**-0.5
    logits = _products(q, k, HEAD)
    if END is not None:
        logits = tl.where(key[None, :] < END, logits, float("-inf"))
    raised = tl.maximum(largest, tl.max(logits, axis=1) * scale)
    weights, decay = tl.exp2(logits * scale - raised[:, None]), tl.exp2(largest - raised)
    total = total * decay + tl.sum(weights, axis=1)
    return _add_weighted(_times(values, decay[:, None]), weights, v, HEAD), raised, total


@triton.jit
def _query_gradient(
    in_q,
    in_k,
    in_v,
    in_gradient,
    in_log_sums,
    in_values,
    out_means,
    out_grad_q,
    out_sums,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    LAST_STEP: tl.constexpr,
):
    width: tl.constexpr = HEADS * HEAD
    row, in_qkv, in_output, in_sums, in_bias = _place(TOKENS, HEADS, HEAD, ROWS)
    q = _load(in_q + in_qkv, row, 3 * width, HEAD, TOKENS)
    gradient = _load(in_gradient + in_output, row, width, HEAD, TOKENS)
    values = _load(in_values + in_output, row, width, HEAD, TOKENS)
    log_sum = tl.load(in_log_sums + in_sums + row, row < TOKENS, 0.0)
    # Softmax's gradient subtracts each query's weighted mean of its weights' gradients.
    mean = tl.sum(values[0].to(tl.float32) * gradient[0].to(tl.float32), axis=1)
    if HEAD > 64:
        mean += tl.sum(values[1].to(tl.float32) * gradient[1].to(tl.float32), axis=1)
    tl.store(out_means + in_sums + row, mean, row < TOKENS)

    own, grad_q = (q, gradient, log_sum * _LOG2_E, mean), _zeros(ROWS, HEAD)
    sources = in_k + in_qkv, in_v + in_qkv
    whole: tl.constexpr = TOKENS // STEP * STEP
    for first in range(0, whole, STEP):
        grad_q = _query_step(grad_q, own, sources, first + tl.arange(0, STEP), width, HEAD, None)
    if LAST_STEP:
        grad_q = _query_step(
            grad_q, own, sources, whole + tl.arange(0, LAST_STEP), width, HEAD, TOKENS
        )
    grad_q = _times(grad_q, HEAD**-0.5)
    _store(out_grad_q + in_qkv, row, grad_q, 3 * width, HEAD, TOKENS)
    _store_sum(out_sums + in_bias, row, grad_q, HEAD, TOKENS)


@triton.jit
def _query_step(
    grad_q, own, sources, key, WIDTH: tl.constexpr, HEAD: tl.constexpr, END: tl.constexpr
):
    q, gradient, log_sum, mean = own
    k = _load(sources[0], key, 3 * WIDTH, HEAD, END)
    v = _load(sources[1], key, 3 * WIDTH, HEAD, END)
    logits, grad_weights = _products(q, k, HEAD), _products(gradient, v, HEAD)
    weights = tl.exp2(logits * (_LOG2_E * HEAD**-0.5) - log_sum[:, None])
    if END is not None:  # Padding's weights overflow if all the true logits are very negative.
        weights = tl.where(key[None, :] < END, weights, 0.0)
    return _add_weighted(grad_q, weights * (grad_weights - mean[:, None]), k, HEAD)


@triton.jit
def _key_gradient(
    in_q,
    in_k,
    in_v,
    in_gradient,
    in_log_sums,
    in_means,
    out_grad_k,
    out_grad_v,
    out_sums,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    LAST_STEP: tl.constexpr,
):
    width: tl.constexpr = HEADS * HEAD
    row, in_qkv, in_output, in_sums, in_bias = _place(TOKENS, HEADS, HEAD, ROWS)
    k = _load(in_k + in_qkv, row, 3 * width, HEAD, TOKENS)
    v = _load(in_v + in_qkv, row, 3 * width, HEAD, TOKENS)
    state = _zeros(ROWS, HEAD), _zeros(ROWS, HEAD)
    sources = in_q + in_qkv, in_gradient + in_output, in_log_sums + in_sums, in_means + in_sums
    whole: tl.constexpr = TOKENS // STEP * STEP
    for first in range(0, whole, STEP):
        state = _key_step(state, k, v, sources, first + tl.arange(0, STEP), width, HEAD, None)
    if LAST_STEP:
        last = whole + tl.arange(0, LAST_STEP)
        state = _key_step(state, k, v, sources, last, width, HEAD, TOKENS)
    grad_k, grad_v = state
    _store(out_grad_k + in_qkv, row, _times(grad_k, HEAD**-0.5), 3 * width, HEAD, TOKENS)
    _store(out_grad_v + in_qkv, row, grad_v, 3 * width, HEAD, TOKENS)
    _store_sum(out_sums + in_bias, row, grad_v, HEAD, TOKENS)


@triton.jit
def _key_step(
    state, k, v, sources, query, WIDTH: tl.constexpr, HEAD: tl.constexpr, END: tl.constexpr
):
    """Its matrices have a row for each key. A query that is padding has a gradient of zeros."""
    grad_k, grad_v = state
    q = _load(sources[0], query, 3 * WIDTH, HEAD, END)
    gradient = _load(sources[1], query, WIDTH, HEAD, END)
    if END is None:
        log_sum, mean = tl.load(sources[2] + query), tl.load(sources[3] + query)
    else:
        log_sum = tl.load(sources[2] + query, query < END, 0.0)
        mean = tl.load(sources[3] + query, query < END, 0.0)
    logits, grad_weights = _products(k, q, HEAD), _products(v, gradient, HEAD)
    weights = tl.exp2(logits * (_LOG2_E * HEAD**-0.5) - (log_sum * _LOG2_E)[None, :])
    grad_logits = weights * (grad_weights - mean[None, :])
    grad_v = _add_weighted(grad_v, weights, gradient, HEAD)
    return _add_weighted(grad_k, grad_logits, q, HEAD), grad_v


@triton.jit
def _place(TOKENS: tl.constexpr, HEADS: tl.constexpr, HEAD: tl.constexpr, ROWS: tl.constexpr):
    """Return a program's tokens, and its head's offsets in each kind of tensor."""
    tiles: tl.constexpr = (TOKENS + ROWS - 1) // ROWS
    tile, number = tl.program_id(0) % tiles, (tl.program_id(0) // tiles).to(tl.int64)
    sample, column = number // HEADS * HEADS * HEAD, number % HEADS * HEAD
    return (
        tile * ROWS + tl.arange(0, ROWS),
        sample * TOKENS * 3 + column,
        sample * TOKENS + column,
        number * TOKENS,
        sample * tiles + tile * HEADS * HEAD + column,
    )


# Triton's shapes are powers of two. So a tile of (tokens, head width) is a pair: its first 64
# columns, and the rest. If there is no rest, the second is never used, and the compiler drops it.


@triton.jit
def _zeros(ROWS: tl.constexpr, HEAD: tl.constexpr):
    return tl.zeros((ROWS, min(HEAD, 64)), tl.float32), tl.zeros((ROWS, 16), tl.float32)


@triton.jit
def _load(start, row, STRIDE: tl.constexpr, HEAD: tl.constexpr, END: tl.constexpr):
    """Rows from `END` on are zeros. With no `END`, all the rows must exist."""
    at = start + row[:, None] * STRIDE
    first = _load_rows(at + tl.arange(0, min(HEAD, 64))[None, :], row, END)
    rest = first
    if HEAD > 64:
        rest = _load_rows(at + tl.arange(64, HEAD)[None, :], row, END)
    return first, rest


@triton.jit
def _load_rows(at, row, END: tl.constexpr):
    return tl.load(at) if END is None else tl.load(at, row[:, None] < END, 0.0)


@triton.jit
def _store(start, row, tile, STRIDE: tl.constexpr, HEAD: tl.constexpr, END: tl.constexpr):
    at = start + row[:, None] * STRIDE
    tl.store(at + tl.arange(0, min(HEAD, 64))[None, :], tile[0], row[:, None] < END)
    if HEAD > 64:
        tl.store(at + tl.arange(64, HEAD)[None, :], tile[1], row[:, None] < END)


@triton.jit
def _store_sum(start, row, tile, HEAD: tl.constexpr, END: tl.constexpr):
    exists = row[:, None] < END
    tl.store(start + tl.arange(0, min(HEAD, 64)), tl.sum(tl.where(exists, tile[0], 0.0), axis=0))
    if HEAD > 64:
        tl.store(start + tl.arange(64, HEAD), tl.sum(tl.where(exists, tile[1], 0.0), axis=0))


@triton.jit
def _times(tile, factor):
    return tile[0] * factor, tile[1] * factor


@triton.jit
def _products(a, b, HEAD: tl.constexpr):
    """Return `a @ b.T`."""
    products = tl.dot(a[0], tl.trans(b[0]))
    if HEAD > 64:
        products = tl.dot(a[1], tl.trans(b[1]), products)
    return products


@triton.jit
def _add_weighted(total, weights, tile, HEAD: tl.constexpr):
    """Return `total + weights @ tile`."""
    weights = weights.to(tile[0].dtype)
    first, rest = tl.dot(weights, tile[0], total[0]), total[1]
    if HEAD > 64:
        rest = tl.dot(weights, tile[1], rest)
    return first, rest
