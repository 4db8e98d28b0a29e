# The paper's best L/16 has image_size 512 and an optim.ema of 0.9999.
about:
  summary: Fine-tuning on ImageNet-1k at 384 px
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 76.5, 85.2, 87.1 from 1k, 21k, JFT
  note: It has not been reproduced here.
extends: vit/b16_finetune
model:
  name: L/16
