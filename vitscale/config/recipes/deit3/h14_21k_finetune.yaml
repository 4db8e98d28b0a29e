about:
  summary: Its fine-tuning on ImageNet-1k
  source: Touvron et al., arXiv 2204.07118
  published: 87.2
  note: It has not been reproduced here.
extends: deit3/b16_21k_finetune
model:
  name: H/14
  drop_path: 0.45
