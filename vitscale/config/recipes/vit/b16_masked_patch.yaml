about:
  summary: Self-supervised pre-training by masked patch prediction
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 79.9 after vit/b16_finetune, from JFT
  note: It has not been reproduced here.
model:
  name: B/16
  gelu: tanh
objective:
  name: masked_patch
  mask_ratio: 0.5
optim:
  name: adamw
  lr: 2.0e-4
  schedule: cosine
  weight_decay: 0.0
train:
  batch_size: 4096
  duration: 1000000
  warmup: 10000
