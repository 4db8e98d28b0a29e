about:
  summary: Self-supervised pre-training on ImageNet-1k's images
  source: He et al., arXiv 2111.06377
  published: 86.9 after mae/h14_finetune
  note: It has not been reproduced here.
extends: mae/b16
model:
  name: H/14
