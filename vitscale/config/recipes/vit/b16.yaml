about:
  summary: Pre-training on ImageNet-1k
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 77.9 after vit/b16_finetune
  note: It has not been reproduced here.
model:
  name: B/16
  pre_logits: true
  gelu: tanh
  dropout: 0.1
objective:
  loss: sigmoid  # as in Google's later configs for ImageNet-1k
augment:
  crop_scale: [0.05, 1.0]
  crop_by: height
optim:
  name: adamw
  lr: 3.0e-3
  schedule: cosine
  weight_decay: 0.3
  clip: 1.0
train:
  batch_size: 4096
  duration: 300ep
  warmup: 10000
