about:
  summary: Pre-training on ImageNet-21k
  source: Touvron et al., arXiv 2204.07118
  published: 85.7 after deit3/b16_21k_finetune
  note: It has not been reproduced here.
extends: deit3/b16
model:
  image_size: 224
  drop_path: 0.1
objective:
  loss: cross_entropy
  smoothing: 0.1
augment:
  crop_padding: 4
  mixup: 0.0
  repeats: 1
optim:
  lr: 1.0e-3
  weight_decay: 0.02
train:
  duration: 240ep
