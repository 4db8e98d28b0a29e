"""Stand in for the vendors' attention kernels, which can't run on the null GPU.

torch chooses among them as it does on an H100. cuDNN is not stubbed, so its two operations are
replaced by ones that allocate their results, and that refuse the shapes on which it has failed.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")


def replace_cudnn() -> None:
    torch.backends.cudnn.enabled = False  # Convolutions then take torch's own kernels.
    name = "_scaled_dot_product_cudnn_attention"
    with warnings.catch_warnings(action="ignore"):  # torch 2.11 warns of an override.
        _library.impl(name, _cudnn_forward, "CUDA", allow_override=True)
        _library.impl(f"{name}_backward", _cudnn_backward, "CUDA", allow_override=True)


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor, bias: Any = None, *_: Any, **__: Any) -> Any:
    if q.shape[2] == 1 or bias is not None:
        raise RuntimeError("cuDNN's attention is reported to fail with one query, or with a mask.")
    seed, offset = (q.new_empty((), dtype=torch.int64) for _ in range(2))
    sums = q.new_empty(*q.shape[:3], 1, dtype=torch.float32).zero_()  # It counts as the launch.
    return torch.empty_like(q), sums, None, None, q.shape[2], k.shape[2], seed, offset, None


def _cudnn_backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> Any:
    return torch.empty_like(q).zero_(), torch.empty_like(k), torch.empty_like(v)


# These compute the values in fp32 on the host. The backward pass uses the saved output, as the
# kernels do.


def _weights(q: Tensor, k: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    logits = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    return (logits if bias is None else logits + bias).softmax(dim=-1)


def _forward(q: Tensor, k: Tensor, v: Tensor, bias: Any = None, *_: Any, scale: Any = None) -> Any:
    return [_weights(q, k, bias if torch.is_tensor(bias) else None, scale) @ v]


def _backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *_: Any, **options: Any
) -> Any:
    scale = options.get("scale") or q.shape[-1] ** -0.5
    weights = _weights(q, k, options.get("bias"), scale)
    of_logits = weights * (gradient @ v.mT - (gradient * out).sum(dim=-1, keepdim=True))
    return scale * of_logits @ k, scale * of_logits.mT @ q, weights.mT @ gradient, of_logits


def _efficient_backward(*args: Any, **options: Any) -> Any:
    gradient, q, k, v, bias, out, *_ = args
    return _backward(gradient, q, k, v, out, bias=bias, **options)


STAND_INS = {
    aten._scaled_dot_product_cudnn_attention: _forward,
    aten._scaled_dot_product_flash_attention: _forward,
    aten._scaled_dot_product_efficient_attention: _forward,
    aten._scaled_dot_product_cudnn_attention_backward: _backward,
    aten._scaled_dot_product_flash_attention_backward: _backward,
    aten._scaled_dot_product_efficient_attention_backward: _efficient_backward,
}
