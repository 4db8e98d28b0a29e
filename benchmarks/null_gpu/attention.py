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


def _weights(q: Tensor, k: Tensor, bias: Any, given: dict[str, Any]) -> Tensor:
    logits = q @ k.mT * (given.get("scale") or q.shape[-1] ** -0.5)
    if given.get("is_causal"):
        logits = logits.where(torch.ones(logits.shape[-2:], dtype=torch.bool).tril(), -torch.inf)
    return (logits if bias is None else logits + bias).softmax(dim=-1)


def _forward(q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Any:
    return [_weights(q, k, given.get("attn_bias"), given) @ v]


def _backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Any:
    scale = given.get("scale") or q.shape[-1] ** -0.5
    weights = _weights(q, k, given.get("attn_bias"), given)
    of_logits = weights * (gradient @ v.mT - (gradient * given["out"]).sum(dim=-1, keepdim=True))
    return scale * of_logits @ k, scale * of_logits.mT @ q, weights.mT @ gradient, of_logits


def _stand_in(op: Any) -> Any:
    """Return an operation's stand-in. The kernels order their arguments differently."""
    names = [argument.name for argument in op.default._schema.arguments]
    function, leading = (_backward, 4) if op.__name__.endswith("backward") else (_forward, 3)
    return lambda *args, **rest: function(
        *args[:leading], dict(zip(names, args, strict=False)) | rest
    )


_NAMES = [f"_scaled_dot_product_{kernel}_attention" for kernel in ("cudnn", "flash", "efficient")]
_OPERATIONS = [getattr(aten, name + ending) for name in _NAMES for ending in ("", "_backward")]
STAND_INS = {op: _stand_in(op) for op in _OPERATIONS}
