# The preprocessing comes with the weights, and so does the head if the classes are the same.
about:
  summary: Its fine-tuning at 224 px
  source: Touvron et al., arXiv 2204.07118
  published: 83.8
  note: It has not been reproduced here.
model:
  name: B/16
  image_size: 224
  class_position: false
  layer_scale: 1.0e-4
  drop_path: 0.2
finetune:
  normalisation: imagenet
objective:
  smoothing: 0.1
augment:
  rand_augment: rand-m9-mstd0.5-inc1
  mixup: 0.8
  cutmix: 1.0
optim:
  name: adamw
  lr: 1.0e-5
  final_lr: 1.0e-5
  weight_decay: 0.1
  clip: 0
train:
  batch_size: 512
  duration: 20ep
  warmup: 5ep
