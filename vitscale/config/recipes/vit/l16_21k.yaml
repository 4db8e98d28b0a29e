about:
  summary: Pre-training on ImageNet-21k
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 85.2 after vit/l16_finetune
  note: It has not been reproduced here.
extends: vit/b16_21k
model:
  name: L/16
