# Give --objective.teacher. DeiT has a second token for the teacher's loss, and this has one for both.
about:
  summary: DeiT's hard distillation, with the labels as half of the loss
  source: Touvron et al., arXiv 2012.12877
  published: 83.4, from RegNetY-160 and with that token
  note: It has not been reproduced here.
model:
  name: B/16
  initialisation: normal
  drop_path: 0.1
  drop_path_by_depth: linear
objective:
  name: distill
  match: hard
  label_weight: 0.5
  smoothing: 0.1
data:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  interpolation: bicubic
augment:
  rand_augment: rand-m9-mstd0.5-inc1
  erase: 0.25
  mixup: 0.8
  cutmix: 1.0
  repeats: 3
optim:
  name: adamw
  lr: 1.0e-3  # 5e-4 for each 512 of the batch
  final_lr: 1.0e-5
  weight_decay: 0.05
  clip: 0
train:
  batch_size: 1024
  duration: 300ep
  warmup: 5ep
