about:
  summary: Its fine-tuning on ImageNet-1k
  source: He et al., arXiv 2111.06377
  published: 86.9
  note: It has not been reproduced here.
extends: mae/b16_finetune
model:
  name: H/14
  drop_path: 0.3
optim:
  lr: 4.0e-3  # 1e-3 for each 256 of the batch
  layer_decay: 0.75
train:
  duration: 50ep
