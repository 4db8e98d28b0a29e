about:
  summary: Pre-training with the settings for JFT-300M
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 87.1 after vit/l16_finetune
  note: It has not been reproduced here.
extends: vit/b16_jft
model:
  name: L/16
optim:
  lr: 4.0e-4
train:
  duration: 14ep
