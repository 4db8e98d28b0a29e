about:
  summary: Fine-tuning on ImageNet-1k at 518 px, with an EMA
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 85.1, 88.0 from 21k, JFT, smaller and with no EMA
  note: It has not been reproduced here.
extends: vit/b16_finetune
model:
  name: H/14
  image_size: 518
optim:
  ema: 0.9999
