# The preprocessing comes with the weights.
about:
  summary: Its fine-tuning on ImageNet-1k
  source: Touvron et al., arXiv 2204.07118
  published: 85.7
  note: It has not been reproduced here.
model:
  name: B/16
  image_size: 224
  class_position: false
  layer_scale: 1.0e-4
  initialisation: normal  # of the new head: LAMB hardly moves one that is zero
  drop_path: 0.15
objective:
  smoothing: 0.1
augment:
  crop_padding: 4
  three_augment: true
  color_jitter: 0.3
  cutmix: 1.0
optim:
  name: lamb
  lr: 3.0e-4
  final_lr: 1.0e-5
  weight_decay: 0.02
  clip: 1.0
train:
  batch_size: 2048
  duration: 50ep
  warmup: 5ep
