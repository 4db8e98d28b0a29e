# docs/reference/benchmarks.md has its result.
about:
  summary: A small ViT for Fashion-MNIST, on two CPU cores
model:
  image_size: 28
  patch_size: 7
  depth: 4
  width: 96
  heads: 4
objective:
  smoothing: 0.1
data:
  mean: [0.286, 0.286, 0.286]
  std: [0.353, 0.353, 0.353]
  center_crop: 1.0
augment:
  crop_scale: null
  flip: 0.0
optim:
  lr: 2.0e-3
  weight_decay: 0.05
train:
  batch_size: 256
  duration: 8ep
  warmup: 10%
eval:
  every: 1ep
