# The architecture and the normalisation come with --init, so this serves every backbone.
about:
  summary: Object detection by DETR, with learned queries and no suppression of duplicates
  source: Carion et al., arXiv 2005.12872
  published: COCO AP 42.0 with a ResNet-50 after 500 epochs
  note: >-
    It has not been reproduced here. It has the paper's shorter schedule, with a warm-up. Images
    lie on a fixed square, whose padding is attended to, and boxes are fractions of that square.
    Scale jitter replaces the paper's resizing and crops. The class loss is divided by the whole
    step's weights. The attention weights have no dropout, and only weight matrices decay.
model:
  head: detr
  image_size: 640  # rounded up to whole patches
objective:
  name: detr
augment:
  scale_jitter: [0.6, 1.6]
optim:
  name: adamw
  lr: 1.0e-5
  head_lr_scale: 10
  schedule: step
  steps_at: [67%]  # epoch 200
  weight_decay: 1.0e-4
  clip: 0.1
train:
  batch_size: 64
  duration: 300ep
  warmup: 0.1%
eval:
  every: 10%
