"""A tiny tokenizer, tiny image-text models of transformers, and images with captions."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.shards import encode, write_tar

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "grey": (99,) * 3}
SIDES = "left", "right", "top"
WORDS = [*COLOURS, *SIDES, "a", "photo", "of", "bar", "on", "the", "is", "thing", "."]
PAD, UNKNOWN, END = 0, 1, 3  # transformers' CLIP has a special meaning for an end token of 2.
VOCABULARY, CONTEXT = 4 + len(WORDS), 9

PAIR = {"model.image_size": 16, "model.patch_size": 4, "model.depth": 2, "model.width": 20}
PAIR |= {"model.heads": 2, "text.depth": 2, "text.width": 12, "text.heads": 2}
PAIR |= {"text.context": CONTEXT, "data.workers": 0, "log.every": 1, "eval.every": None}
PAIR |= {"train.batch_size": 12, "train.duration": 6, "train.warmup": 2, "optim.eps": 1e-5}


def save_tokenizer(folder, words=WORDS, has_end=True):
    ids = {word: n for n, word in enumerate(["<pad>", "<unk>", "<s>", "</s>", *words])}
    backend = Tokenizer(models.WordLevel(ids, "<unk>"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    if has_end:
        backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", END)])
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(
        folder
    )
    return str(folder)


def tokens_of(texts):
    """What `save_tokenizer`'s tokenizer must give, worked out without it."""
    rows = torch.full((len(texts), CONTEXT), PAD)
    for row, text in zip(rows, texts, strict=True):
        words = text.lower().replace(".", " .").split()[: CONTEXT - 1]
        ids = [4 + WORDS.index(word) if word in WORDS else UNKNOWN for word in words]
        row[: len(ids) + 1] = torch.tensor([*ids, END])
    return rows


def save_pair(folder, family):
    """Save a random CLIPModel or SiglipModel with its tokenizer and processor, and return it."""
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    vision = sizes | {"hidden_size": 20, "image_size": 16, "patch_size": 4}
    text = sizes | {"hidden_size": 12, "vocab_size": VOCABULARY, "eos_token_id": END}
    text |= {"max_position_embeddings": CONTEXT, "bos_token_id": 2, "pad_token_id": PAD}
    if family == "clip":
        config = transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
    else:
        text["projection_size"] = 20
        config = transformers.SiglipConfig(text_config=text, vision_config=vision)
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    if family == "siglip":
        model.logit_scale.data.fill_(2)
        model.logit_bias.data.fill_(-3)
    model.save_pretrained(folder)
    size = {"height": 16, "width": 16}
    transformers.SiglipImageProcessor(size=size).save_pretrained(folder)
    save_tokenizer(folder)
    return model


def draw_bars(count, seed=0):
    """Return images (count, 16, 16, 3) of a coloured bar on noise, their colours and captions."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, 60, (count, 16, 16, 3), dtype=np.uint8)
    places = {"left": np.s_[:, :6], "right": np.s_[:, 10:], "top": np.s_[:6]}
    colours, captions = [list(COLOURS)[n % 4] for n in range(count)], []
    for number, (image, colour) in enumerate(zip(pixels, colours, strict=True)):
        image[places[side := SIDES[number // 4 % 3]]] += np.uint8(COLOURS[colour]) // 4 * 3
        captions.append([f"a {colour} bar on the {side}", f"the {side} is {colour}"])
    return pixels, colours, captions


def as_input(pixels):
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1


def write_captioned(path, pixels, captions):
    """Write a tar with a .txt for each image, unless its captions are None."""
    members = []
    for number, (image, own) in enumerate(zip(pixels, captions, strict=True)):
        members.append((f"{number:04d}.png", encode(image)))
        members += [] if own is None else [(f"{number:04d}.txt", "\n".join(own).encode())]
    return write_tar(path, members)


def write_classes(folder, pixels, names):
    for number, (image, name) in enumerate(zip(pixels, names, strict=True)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / f"{number:04d}.png").write_bytes(encode(image))
    return folder


def on_bars(folder):
    """Return the flags of a tiny pair, with its tokenizer and two captioned sets."""
    flags = PAIR | {"text.tokenizer": save_tokenizer(folder / "tokenizer")}
    for role, count in ("train", 24), ("val", 7):
        pixels, _, captions = draw_bars(count, seed=count)
        flags[f"data.{role}"] = str(write_captioned(folder / f"{role}.tar", pixels, captions))
    return flags
