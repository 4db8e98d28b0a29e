about:
  summary: Pre-training on ImageNet-1k at 154 px
  source: Touvron et al., arXiv 2204.07118
  published: 85.2 after deit3/h14_finetune
  note: It has not been reproduced here.
extends: deit3/b16
model:
  name: H/14
  image_size: 154
  drop_path: 0.6
