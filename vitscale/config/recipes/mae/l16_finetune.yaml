about:
  summary: Its fine-tuning on ImageNet-1k
  source: He et al., arXiv 2111.06377
  published: 86.0
  note: It has not been reproduced here.
extends: mae/b16_finetune
model:
  name: L/16
  drop_path: 0.2
optim:
  lr: 4.0e-3  # 1e-3 for each 256 of the batch
  layer_decay: 0.75
train:
  duration: 50ep
