# The architecture and the normalisation come with --init, so this serves every backbone.
about:
  summary: Semantic segmentation by a linear head on a frozen backbone
  source: Siméoni et al., arXiv 2508.10104
  published: ADE20K mIoU 47.0, 51.8 and 54.9 from DINOv3 S, B and L
  note: >-
    It has not been reproduced here. The head has no BatchNorm and no channel dropout. Colours
    are jittered together, and brightness by a factor.
model:
  head: segment_linear
  image_size: 512  # rounded up to whole patches
  freeze: all
objective:
  name: segment
augment:
  scale_jitter: [0.5, 2.0]
  max_class_share: 0.75
  color_jitter: 0.3
  saturation_jitter: 0.5
  hue_jitter: 0.1
  jitter_probability: 0.5
optim:
  name: adamw
  lr: 1.0e-3
  weight_decay: 1.0e-3
  clip: 0
train:
  batch_size: 16
  duration: 32ep  # 40,000 steps on ADE20K
  warmup: 3.75%
eval:
  every: 10%
