about:
  summary: Its fine-tuning at 224 px
  source: Touvron et al., arXiv 2204.07118
  published: 85.2
  note: It has not been reproduced here.
extends: deit3/b16_finetune
model:
  name: H/14
  drop_path: 0.55
