about:
  summary: Self-supervised pre-training on ImageNet-1k's images
  source: He et al., arXiv 2111.06377
  published: 83.7 after mae/b16_finetune
  note: It has not been reproduced here.
model:
  name: B/16
  positions: sincos
objective:
  name: mae
  mask_ratio: 0.75
  normalise_pixels: true
data:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  interpolation: bicubic
augment:
  crop_scale: [0.2, 1.0]
optim:
  name: adamw
  lr: 2.4e-3  # 1.5e-4 for each 256 of the batch
  betas: [0.9, 0.95]
  weight_decay: 0.05
  clip: 0
train:
  batch_size: 4096
  duration: 1600ep
  warmup: 40ep
