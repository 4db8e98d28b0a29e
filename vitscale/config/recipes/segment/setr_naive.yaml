# The architecture and the normalisation come with --init, so this serves every backbone.
about:
  summary: Semantic segmentation by SETR's naive decoder
  source: Zheng et al., arXiv 2012.15840
  published: ADE20K mIoU 48.06 from ViT-L/16, or 48.80 with scales and flips
  note: >-
    It has not been reproduced here. AdamW replaces the paper's SGD, whose rates destroy what DINOv2
    has learned. LayerNorm replaces BatchNorm, and the loss is divided by the labelled pixels, not
    by all. Colours are jittered together, and brightness by a factor.
model:
  head: setr_naive
  image_size: 512  # rounded up to whole patches
objective:
  name: segment
  aux_weight: 0.4
augment:
  scale_jitter: [0.5, 2.0]
  max_class_share: 0.75
  color_jitter: 0.3
  saturation_jitter: 0.5
  hue_jitter: 0.1
  jitter_probability: 0.5
optim:
  name: adamw
  lr: 3.0e-5
  head_lr_scale: 30
  layer_decay: 0.8
  schedule: poly
  weight_decay: 0.05
  clip: 1
train:
  batch_size: 16
  duration: 127ep  # 160,000 steps on ADE20K
  warmup: 2%
eval:
  every: 10%
