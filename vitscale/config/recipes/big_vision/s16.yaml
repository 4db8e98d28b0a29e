about:
  summary: A 90-epoch baseline on ImageNet-1k
  source: Beyer et al., arXiv 2205.01580
  published: 76.5
  note: It has not been reproduced here.
model:
  name: S/16
  pool: mean
  positions: sincos
  pre_logits: true
  gelu: tanh
augment:
  crop_scale: [0.05, 1.0]
  crop_by: height
  rand_augment: rand-m10-n2-p1.0  # timm's operations, which differ a little from big_vision's
  mixup: 0.2
optim:
  name: adamw
  lr: 1.0e-3
  weight_decay: 0.1
  clip: 1.0
train:
  batch_size: 1024
  duration: 90ep
  warmup: 10000
