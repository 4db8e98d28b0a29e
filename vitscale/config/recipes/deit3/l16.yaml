about:
  summary: Pre-training on ImageNet-1k at 192 px
  source: Touvron et al., arXiv 2204.07118
  published: 84.9 after deit3/l16_finetune
  note: It has not been reproduced here.
extends: deit3/b16
model:
  name: L/16
  drop_path: 0.45
