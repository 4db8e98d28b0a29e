"""timm's models in the shapes of vitscale's, to compare with."""

from functools import partial

import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from timm.layers import DropPath, SwiGLUPacked
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.cases import plain_detectors, plain_eomt, plain_heads
from vitscale.config import Config, ModelConfig

DINOV3 = "vit_huge_plus_patch16_dinov3_qkvb"  # It is the peer of any model with RoPE.
_GATED = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
CLASSES_IN_A_CROP = 10  # EoMT's cost grows with them.


def peer_of(config: Config) -> nn.Module:
    """Return a module that takes images and their labels or masks, and gives the run's loss."""
    if config.text_tower:
        return OpenClip(config)
    if config.objective.name in ("one_stage", "faster_rcnn", "detr"):
        return PlainDetector(config.model)
    if head := config.model.head:
        return TimmEomt(config) if head == "eomt" else TimmSegmenter(config.model)
    if config.model.decomposed_positions:
        return TransformersVitDet(config.model)
    return (TimmMae if config.objective.name == "mae" else TimmClassifier)(config.model)


def timm_vit(config: ModelConfig) -> nn.Module:
    """Return timm's ViT with the same architecture and parameter names, and no drop path."""
    sizes = {
        "img_size": config.image_size,
        "patch_size": config.patch_size,
        "num_classes": config.classes,
        "embed_dim": config.width,
        "depth": config.depth,
        "num_heads": config.heads,
    }
    if config.positions == "rope":
        return timm.create_model(DINOV3, **sizes, global_pool="token")
    gelu = partial(nn.GELU, approximate="tanh" if config.gelu == "tanh" else "none")
    return VisionTransformer(
        **sizes,
        **(_GATED if config.mlp == "swiglu" else {"act_layer": gelu}),
        mlp_ratio=config.mlp_width * (1 + (config.mlp == "swiglu")) / config.width,
        qk_norm=config.qk_norm,
        init_values=config.layer_scale,
        global_pool="token" if config.pool == "token" else "avg",
        class_token=config.has_class_token,
        no_embed_class=not config.class_position,
        fc_norm=config.fc_norm,
    )


def add_drop_path(network: nn.Module, rate: float) -> None:
    """Give every block the same rate, as DeiT III does. timm's own option raises it by depth."""
    for block in network.blocks:
        block.drop_path1, block.drop_path2 = DropPath(rate), DropPath(rate)


class TimmClassifier(nn.Module):
    """timm's ViT with its loss."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.network = timm_vit(config)
        add_drop_path(self.network, config.drop_path)
        if config.lora_rank:
            self.network = _with_lora(self.network, config)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.network(images), labels)


def _with_lora(network: nn.Module, config: ModelConfig) -> nn.Module:
    """Add peft's terms. The frozen matrices are held in bf16, which is the best case for peft."""
    import peft

    for layer in (layer for layer in network.blocks.modules() if isinstance(layer, nn.Linear)):
        layer.bfloat16()
    matrices = r"blocks\.\d+\.(attn\.(qkv|proj)|mlp\.fc[12])"
    sizes = {"r": config.lora_rank, "lora_alpha": config.lora_alpha}
    settings = peft.LoraConfig(**sizes, target_modules=matrices, modules_to_save=["head"])
    return peft.get_peft_model(network, settings)


class TransformersVitDet(nn.Module):
    """transformers' ViTDet, since timm has none, with compiled blocks and a pooled classifier."""

    def __init__(self, config: ModelConfig) -> None:
        from transformers import VitDetConfig, VitDetModel

        super().__init__()
        windowed = [i for i in range(config.depth) if config.pattern_of(i) == "window"]
        sizes = {"hidden_size": config.width, "num_hidden_layers": config.depth}
        sizes |= {"num_attention_heads": config.heads, "patch_size": config.patch_size}
        sizes |= {"image_size": config.image_size, "pretrain_image_size": config.image_size}
        sizes |= {"window_size": config.window, "window_block_indices": windowed}
        with torch.device("cpu"):  # It reads its drop path's rates back as it is built.
            network = VitDetModel(VitDetConfig(**sizes, use_relative_position_embeddings=True))
        self.network = network.to(torch.get_default_device())
        for block in network.encoder.layer:
            block.compile(dynamic=False)
        self.head = nn.Linear(config.width, config.classes)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.network(images).last_hidden_state.mean(dim=(2, 3))
        return F.cross_entropy(self.head(features), labels)


class TimmSegmenter(nn.Module):
    """timm's ViT under a head in plain torch. The head and its loss are compiled as one graph."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        new_head, self.blocks = plain_heads.HEADS[config.head]
        self.network = timm_vit(config).requires_grad_(not config.freeze)
        self.network.reset_classifier(0)
        if config.head != "segment_linear":  # SETR's heads have norms of their own.
            self.network.norm = nn.Identity()
        self.head, self.ignored = new_head(config.width, config.classes), config.classes

    def forward(self, images: Tensor, masks: Tensor) -> Tensor:
        blocks = sorted(set(self.blocks))
        maps = self.network.forward_intermediates(
            images, blocks, norm=True, output_fmt="NLC", intermediates_only=True
        )
        grid = self.network.patch_embed.grid_size
        by_block = {
            b: x.unflatten(1, grid).permute(0, 3, 1, 2) for b, x in zip(blocks, maps, strict=True)
        }
        return self.loss([by_block[block] for block in self.blocks], masks)

    @torch.compile(dynamic=False)
    def loss(self, maps: list[Tensor], masks: Tensor) -> Tensor:
        return plain_heads.loss(self.head(maps), masks, self.ignored)


class TimmEomt(nn.Module):
    """EoMT in plain torch. It takes no masks: its targets are made once, and cost it nothing."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        vit, (height, width) = timm_vit(config.model), config.model.input_size
        vit.reset_classifier(0)
        self.eomt = plain_eomt.Eomt(vit, config.model.classes).compile_parts()
        stripes = torch.arange(width, device="cpu") * CLASSES_IN_A_CROP // width
        targets = plain_eomt.targets(stripes.expand(1, height, width), config.model.classes)
        self.one_hot, self.labels = (each[0].to(vit.pos_embed.device) for each in targets)

    def forward(self, images: Tensor, _masks: Tensor) -> Tensor:
        count = len(images)
        return self.eomt.loss(self.eomt(images), [self.one_hot] * count, [self.labels] * count)


class PlainDetector(nn.Module):
    """timm's ViT, or transformers' ViTDet, under a detector that isn't vitscale's."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        sizes, self.blocks = (config.width, config.head_width, config.classes), [config.depth - 1]
        if config.decomposed_positions:
            self.network = TransformersVitDet(config).network
        else:
            self.network = timm_vit(config)
            self.network.reset_classifier(0)
        if config.head == "detr":
            self.head = plain_detectors.Detr(*sizes).for_the_null_gpu()
        elif config.head == "one_stage":
            self.head = plain_detectors.OneStage(*sizes)
            self.blocks = [config.depth * quarter // 4 - 1 for quarter in (1, 2, 3, 4)]
        else:
            self.head = plain_detectors.FasterRcnn(*sizes, has_pyramid=config.head == "vitdet")
        self.head.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor, _labels: Tensor) -> Tensor:
        if not isinstance(self.network, VisionTransformer):
            return self.head([self.network(images).last_hidden_state])
        maps = self.network.forward_intermediates(
            images, self.blocks, norm=True, output_fmt="NLC", intermediates_only=True
        )
        grid = self.network.patch_embed.grid_size
        return self.head([x.unflatten(1, grid).permute(0, 3, 1, 2) for x in maps])


class OpenClip(nn.Module):
    """open_clip's model with compiled blocks, and the loss that its large runs use."""

    def __init__(self, config: Config) -> None:
        import open_clip

        super().__init__()
        model, text = config.model, config.text
        vision = {"layers": model.depth, "width": model.width, "patch_size": model.patch_size}
        vision |= {"head_width": model.width // model.heads, "image_size": model.image_size}
        sizes = {"layers": text.depth, "width": text.width, "heads": text.heads}
        sizes |= {"context_length": text.context, "vocab_size": text.vocabulary}
        self.network = open_clip.CLIP(model.projection, vision, sizes)
        for block in (
            *self.network.visual.transformer.resblocks,
            *self.network.transformer.resblocks,
        ):
            block.compile(dynamic=False)
        ranks = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
        self.loss = open_clip.ClipLoss(True, gather_with_grad=True, cache_labels=True, **ranks)

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        of_images = self.network.encode_image(images, normalize=True)
        # The null GPU refuses cuDNN a mask. Another fused kernel is counted the same.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
            of_texts = self.network.encode_text(tokens, normalize=True)
        return self.loss(of_images, of_texts, self.network.logit_scale.exp())


class TimmMae(nn.Module):
    """The MAE of the paper with its loss, built from timm's blocks because timm has none.

    It embeds only the visible patches, and pays nothing for cutting or shuffling them.
    """

    def __init__(self, config: ModelConfig) -> None:
        def stack(width: int, heads: int, depth: int) -> nn.Module:
            blocks = (Block(width, heads, qkv_bias=True) for _ in range(depth))
            return nn.Sequential(*blocks, nn.LayerNorm(width))

        super().__init__()
        width = config.width
        self.patches, self.pixels = config.patches, 3 * config.patch_size**2
        self.embed, self.project = nn.Linear(self.pixels, width), nn.Linear(width, 512)
        self.encoder, self.decoder = stack(width, config.heads, config.depth), stack(512, 16, 8)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.mask_token = nn.Parameter(torch.zeros(1, 1, 512))
        self.head = nn.Linear(512, self.pixels)

    def forward(self, images: Tensor, _labels: Tensor) -> Tensor:
        size, seen = len(images), self.patches // 4
        patches = images.permute(0, 2, 3, 1).view(size, self.patches, self.pixels)
        x = torch.cat([self.class_token.expand(size, 1, -1), self.embed(patches[:, :seen])], 1)
        masked = self.mask_token.expand(size, self.patches - seen, -1)
        x = self.decoder(torch.cat([self.project(self.encoder(x)), masked], 1))
        variance, mean = torch.var_mean(patches, -1, keepdim=True)
        return (self.head(x)[:, 1:] - (patches - mean) / (variance + 1e-6).sqrt()).square().mean()
