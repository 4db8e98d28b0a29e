about:
  summary: Self-supervised pre-training on ImageNet-1k's images
  source: He et al., arXiv 2111.06377
  published: 86.0 after mae/l16_finetune
  note: It has not been reproduced here.
extends: mae/b16
model:
  name: L/16
