about:
  summary: Pre-training on ImageNet-1k at 192 px
  source: Touvron et al., arXiv 2204.07118
  published: 83.8 after deit3/b16_finetune
  note: It has not been reproduced here.
model:
  name: B/16
  image_size: 192
  class_position: false
  layer_scale: 1.0e-4
  initialisation: normal  # LAMB hardly moves a head that is zero
  drop_path: 0.2
objective:
  loss: bce
data:
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  interpolation: bicubic
  center_crop: 1.0
augment:
  three_augment: true
  color_jitter: 0.3
  mixup: 0.8
  cutmix: 1.0
  repeats: 3
optim:
  name: lamb
  lr: 3.0e-3
  final_lr: 1.0e-5
  weight_decay: 0.05
  clip: 1.0
train:
  batch_size: 2048
  duration: 800ep
  warmup: 5ep
