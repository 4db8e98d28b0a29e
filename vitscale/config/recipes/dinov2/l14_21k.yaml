about:
  summary: DINOv2 on ImageNet-22k, with Sinkhorn's targets
  published: 82.0 by k-NN
extends: dinov2/l16
model:
  name: L/14
  mlp: swiglu
  drop_path: 0.4
objective:
  prototypes: 131072
  bottleneck: 384
  ibot_head: true
  sinkhorn: true
  temperature_warmup: 0.06  # 37,500 steps
  freeze_prototypes: 0.002  # 1,250 steps
  teacher_momentum: 0.994
  final_weight_decay: 0.2
  koleo_group: 32  # the batch of each of their 96 GPUs
optim:
  lr: 3.464e-4  # 2e-4 x sqrt(batch / 1024)
  layer_decay: 1.0
train:
  batch_size: 3072
  duration: 625000
  warmup: 100000
