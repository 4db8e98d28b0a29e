# The authors clip the backbone and each head at 3, and this the whole gradient.
about:
  summary: DINOv2 on ImageNet-1k
  source: Oquab et al., arXiv 2304.07193
  published: 81.6 by k-NN
  note: It has not been reproduced here.
extends: dino/s16
model:
  name: L/16
  layer_scale: 1.0e-5
  drop_path: 0.3
  drop_path_by_depth: constant
objective:
  global_scale: [0.32, 1.0]
  local_scale: [0.05, 0.32]
  teacher_temperature: [0.04, 0.07]
  teacher_momentum: 0.992
  train_gain: true
  patch_embedding_lr: 0.2
  ibot: 1.0
  koleo: 0.1
  koleo_group: 64  # the batch of each of their 32 GPUs
optim:
  lr: 5.657e-3  # 4e-3 x sqrt(batch / 1024)
  layer_decay: 0.9
train:
  batch_size: 2048
  duration: 125000
  warmup: 12500
