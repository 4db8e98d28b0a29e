"""The detectors in plain torch, torchvision and transformers, to compare with.

Each takes a backbone's maps (batch, width, rows, columns), and gives a loss. The null GPU can't
count shapes that depend on values. So Faster R-CNN and the one-stage head get ready-made regions
and targets, and pay nothing for matching, sampling or suppression.
"""

from functools import partial

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou, roi_align

OBJECTS_IN_AN_IMAGE = 7  # This is COCO's mean.


def conv_norm(inputs: int, outputs: int, kernel: int, eps: float = 1e-5) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, kernel, padding="same", bias=False),
        LayerNorm2d(outputs, eps=eps),
    ]


def conv_norm_relu(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(*conv_norm(inputs, outputs, kernel), nn.ReLU())


def pyramid_level(channels: int, width: int, scale: float) -> nn.Sequential:
    layers: list[nn.Module] = [nn.MaxPool2d(2, ceil_mode=True)] if scale < 1 else []
    if scale >= 2:
        layers.append(nn.ConvTranspose2d(channels, channels := channels // 2, 2, 2))
    if scale == 4:
        layers += [LayerNorm2d(channels), nn.GELU()]
        layers.append(nn.ConvTranspose2d(channels, channels := channels // 2, 2, 2))
    return nn.Sequential(
        *layers, *conv_norm(channels, width, 1, 1e-6), *conv_norm(width, width, 3, 1e-6)
    )


class OneStage(nn.Module):
    def __init__(self, channels: int, width: int, classes: int) -> None:
        super().__init__()
        self.join = conv_norm_relu(4 * channels, 4 * width, 1)
        self.levels = nn.ModuleList(pyramid_level(4 * width, width, s) for s in (2, 1, 0.5))
        self.towers = nn.ModuleList(
            nn.Sequential(*(conv_norm_relu(width, width, 3) for _ in "12"), nn.Conv2d(width, n, 1))
            for n in (classes, 4)
        )

    @torch.compile(dynamic=False)
    def forward(self, maps: list[Tensor]) -> Tensor:
        joined = self.join(torch.cat(maps, dim=1))
        levels = [level(joined) for level in self.levels]
        logits, boxes = (
            torch.cat([tower(x).flatten(2).mT for x in levels], 1).float() for tower in self.towers
        )
        errors = F.binary_cross_entropy_with_logits(logits, 0 * logits.detach(), reduction="none")
        return (errors * logits.sigmoid().square()).sum() + boxes.exp().sum()


class FasterRcnn(nn.Module):
    """ViTDet's head, or without `has_pyramid` that of ViT-FRCNN."""

    def __init__(self, channels: int, width: int, classes: int, has_pyramid: bool) -> None:
        super().__init__()
        self.has_pyramid, dense = (
            has_pyramid,
            [nn.Flatten(), nn.Linear(49 * width, 4 * width), nn.ReLU()],
        )
        if has_pyramid:
            self.neck = nn.ModuleList(pyramid_level(channels, width, s) for s in (4, 2, 1, 0.5))
            box_layers = [*(conv_norm_relu(width, width, 3) for _ in range(4)), *dense]
        else:
            blocks = (
                nn.Sequential(conv_norm_relu(width, width, 3), *conv_norm(width, width, 3))
                for _ in range(4)
            )
            self.neck = nn.ModuleList([conv_norm_relu(channels, width, 1), *blocks])
            box_layers = [*dense, nn.Linear(4 * width, 4 * width), nn.ReLU()]
        convs = [(nn.Conv2d(width, width, 3, padding=1), nn.ReLU()) for _ in range(1 + has_pyramid)]
        self.rpn = nn.Sequential(*sum(convs, ()), nn.Conv2d(width, 15 if has_pyramid else 75, 1))
        self.box_network = nn.Sequential(*box_layers, nn.Linear(4 * width, 5 * classes + 1))

    def forward(self, maps: list[Tensor]) -> Tensor:
        levels, loss = self.first_stage(*maps)
        levels = levels[:4]
        regions = loss.new_zeros(len(maps[0]) * 512 // len(levels), 5)
        pooled = [roi_align(x, regions, 7, sampling_ratio=2, aligned=True) for x in levels]
        return loss + self.second_stage(pooled)

    @torch.compile(dynamic=False)
    def first_stage(self, x: Tensor) -> tuple[list[Tensor], Tensor]:
        if self.has_pyramid:
            levels = [level(x) for level in self.neck]
            levels.append(levels[-1][:, :, ::2, ::2])
        else:
            x = self.neck[0](x)
            for block in self.neck[1:]:
                x = F.relu(x + block(x))
            levels = [x]
        outputs = torch.cat([self.rpn(level).flatten(1) for level in levels], dim=1)
        return levels, outputs[:, : 5 * 256].float().abs().mean()

    @torch.compile(dynamic=False)
    def second_stage(self, pooled: list[Tensor]) -> Tensor:
        return self.box_network(torch.cat(pooled)).float().logsumexp(dim=1).mean()


class Detr(nn.Module):
    """transformers' DETR with its own matcher and loss, on ready maps in place of its ResNet."""

    def __init__(self, channels: int, width: int, classes: int, **settings: object) -> None:
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

        super().__init__()
        resnet = ResNetConfig(depths=[1], hidden_sizes=[channels], out_indices=[1])
        sizes = {"d_model": width, "num_labels": classes, "auxiliary_loss": True}
        for half in "encoder", "decoder":
            sizes |= {f"{half}_attention_heads": width // 32, f"{half}_ffn_dim": 8 * width}
        self.network = DetrForObjectDetection(
            DetrConfig(backbone_config=resnet, **sizes | settings)
        )
        self.network.model.backbone.model = _AsList()
        self.labels: list[dict[str, Tensor]] = []

    def for_the_null_gpu(self) -> "Detr":
        """Compile the layers. Leave out the padding's mask, and a check that reads boxes back."""
        from transformers.loss import loss_for_object_detection

        loss_for_object_detection.generalized_box_iou = generalized_box_iou
        encoder, decoder = self.network.model.encoder, self.network.model.decoder
        for half, mask in (encoder, "attention_mask"), (decoder, "encoder_attention_mask"):
            half.register_forward_pre_hook(partial(_without, mask), with_kwargs=True)
        for layer in *encoder.layers, *decoder.layers:
            layer.compile(dynamic=False)
        classes, boxes = torch.zeros(OBJECTS_IN_AN_IMAGE).long(), torch.rand(OBJECTS_IN_AN_IMAGE, 4)
        self.labels = [{"class_labels": classes, "boxes": boxes}]
        return self

    def forward(self, maps: list[Tensor]) -> Tensor:
        return self.network(*maps, labels=self.labels * len(maps[0])).loss


def _without(name: str, _module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    return args, kwargs | {name: None}


class _AsList(nn.Module):
    def forward(self, features: Tensor) -> list[Tensor]:
        return [features]
