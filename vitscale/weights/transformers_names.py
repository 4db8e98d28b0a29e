"""The names of a ViT's tensors in transformers' files."""

_ENDS = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "pre_logits.fc": "pooler.dense",
    "head": "classifier",
}
_IN_A_BLOCK = {
    "norm1": ["layernorm_before"],
    "attn.qkv": [f"attention.attention.{part}" for part in ("query", "key", "value")],
    "attn.proj": ["attention.output.dense"],
    "norm2": ["layernorm_after"],
    "mlp.fc1": ["intermediate.dense"],
    "mlp.fc2": ["output.dense"],
}
# transformers 5 has other names in memory, and they reach a file that save_pretrained didn't write.
_IN_MEMORY = {
    "layers.": "encoder.layer.",
    ".q_proj": ".attention.query",
    ".k_proj": ".attention.key",
    ".v_proj": ".attention.value",
    ".o_proj": ".output.dense",
    ".mlp.fc1": ".intermediate.dense",
    ".mlp.fc2": ".output.dense",
}


def saved_name(key: str) -> str:
    """As `their_names` gives it."""
    key = key.removeprefix("vit.")
    for in_memory, saved in _IN_MEMORY.items():
        key = key.replace(in_memory, saved)
    return key


def their_names(ours: str) -> list[str]:
    """Without the leading `vit.`. Our qkv is three of theirs."""
    if ours in _ENDS:
        return [_ENDS[ours]]
    module, _, part = ours.rpartition(".")
    if module in _ENDS:
        return [f"{_ENDS[module]}.{part}"]
    _, number, inner = module.split(".", 2)
    return [f"encoder.layer.{number}.{theirs}.{part}" for theirs in _IN_A_BLOCK[inner]]
