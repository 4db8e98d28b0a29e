about:
  summary: Pre-training on ImageNet-21k
  source: Touvron et al., arXiv 2204.07118
  published: 87.0 after deit3/l16_21k_finetune
  note: It has not been reproduced here.
extends: deit3/b16_21k
model:
  name: L/16
  drop_path: 0.3
