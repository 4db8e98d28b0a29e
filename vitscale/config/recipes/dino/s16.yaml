# The authors' script clips each tensor at 3, and this the whole gradient.
about:
  summary: DINO, at its script's defaults
  source: Caron et al., arXiv 2104.14294
  published: 69.3 by k-NN
  note: It has not been reproduced here.
model:
  name: S/16
  initialisation: normal
  drop_path: 0.1
  drop_path_by_depth: linear
objective:
  name: dino
  teacher_momentum: 0.996
data:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  interpolation: bicubic
optim:
  name: adamw
  lr: 1.0e-3  # 5e-4 for each 256 of the batch
  final_lr: 1.0e-6
  weight_decay: 0.04
  clip: 3.0
train:
  batch_size: 512
  duration: 100ep
  warmup: 10ep
