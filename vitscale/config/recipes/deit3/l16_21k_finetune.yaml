about:
  summary: Its fine-tuning on ImageNet-1k
  source: Touvron et al., arXiv 2204.07118
  published: 87.0
  note: It has not been reproduced here.
extends: deit3/b16_21k_finetune
model:
  name: L/16
  drop_path: 0.4
