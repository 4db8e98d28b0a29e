# The architecture and the preprocessing come with --init, so this serves every size.
about:
  summary: What the open backbones' fine-tuning recipes share
  source: This project
  published: none
  note: Its accuracy is unknown on ImageNet.
model:
  drop_path: 0.1
  drop_path_by_depth: linear
objective:
  smoothing: 0.1
augment:
  crop_scale: [0.3, 1.0]
  rand_augment: rand-m9-mstd0.5-inc1
optim:
  name: adamw
  lr: 8.0e-5  # scale it with the square root of the batch
  final_lr: 1.0e-6
  weight_decay: 0.05
  layer_decay: 0.8
  head_lr_scale: 10  # it starts at zero, and the backbone's rate would hardly move it
train:
  batch_size: 512
  duration: 20ep
  warmup: 10%
