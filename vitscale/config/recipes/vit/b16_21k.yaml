about:
  summary: Pre-training on ImageNet-21k
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 84.0 after vit/b16_finetune
  note: It has not been reproduced here.
extends: vit/b16
objective:
  loss: sigmoid
optim:
  lr: 1.0e-3
  final_lr: 1.0e-5
  schedule: linear
  weight_decay: 0.03
  clip: 0
train:
  duration: 90ep
