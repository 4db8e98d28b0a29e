about:
  summary: Pre-training on ImageNet-1k
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 76.5 after vit/l16_finetune
  note: It has not been reproduced here.
extends: vit/b16
model:
  name: L/16
