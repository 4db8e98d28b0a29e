# JFT is not public. Its epochs are of 303M images, so scale the duration to your data.
about:
  summary: Pre-training with the settings for JFT-300M
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 84.2 after vit/b16_finetune
  note: It has not been reproduced here.
extends: vit/b16_21k
model:
  dropout: 0.0
optim:
  lr: 8.0e-4
  weight_decay: 0.1
train:
  duration: 7ep
