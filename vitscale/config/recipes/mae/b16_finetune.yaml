about:
  summary: Its fine-tuning on ImageNet-1k
  source: He et al., arXiv 2111.06377
  published: 83.7
  note: It has not been reproduced here.
model:
  name: B/16
  image_size: 224
  positions: learned  # they start as the fixed ones
  pool: mean
  fc_norm: true
  drop_path: 0.1
  drop_path_by_depth: linear
objective:
  smoothing: 0.1
finetune:
  normalisation: imagenet
  final_norm: new  # and the head is zero, where the authors' has a deviation of 2e-5
data:
  interpolation: bicubic
  center_crop: 0.875
  resize: crop
augment:
  rand_augment: rand-m9-mstd0.5-inc1
  erase: 0.25
  mixup: 0.8
  cutmix: 1.0
optim:
  name: adamw
  lr: 2.0e-3  # 5e-4 for each 256 of the batch
  final_lr: 1.0e-6
  weight_decay: 0.05
  layer_decay: 0.65
  clip: 0
train:
  batch_size: 1024
  duration: 100ep
  warmup: 5ep
