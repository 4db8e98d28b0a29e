about:
  summary: Its fine-tuning at 224 px
  source: Touvron et al., arXiv 2204.07118
  published: 84.9
  note: It has not been reproduced here.
extends: deit3/b16_finetune
model:
  name: L/16
  drop_path: 0.45
