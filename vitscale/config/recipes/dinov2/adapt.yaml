# The architecture and the preprocessing come with --init, so this serves every size.
about:
  summary: Going on from a published backbone, on unlabelled images
  source: This project, for Oquab et al., arXiv 2304.07193
  published: none
  note: Its accuracy is unknown.
model:
  image_size: 224
  drop_path: 0.1
objective:
  name: dino
  global_scale: [0.32, 1.0]
  local_scale: [0.05, 0.32]
  freeze_backbone: 0.1  # the heads are not published, so they start afresh
  final_weight_decay: null
  sinkhorn: true
  ibot: 1.0
  koleo: 0.1
optim:
  lr: 2.0e-4
  final_lr: 1.0e-6
  weight_decay: 0.04
  layer_decay: 0.9
  clip: 3.0
train:
  batch_size: 512
  duration: 10000
  warmup: 20%  # past the freeze, or the backbone would start at the peak
