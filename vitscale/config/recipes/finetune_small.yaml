about:
  summary: Fine-tuning any backbone on hundreds or thousands of images
  source: This project
  published: none
  note: Tried with DINOv2-S on Fashion-MNIST only.
extends: finetune
model:
  drop_path: 0.0
augment:
  crop_scale: [0.5, 1.0]
  rand_augment: rand-m5-mstd0.5-inc1
optim:
  lr: 1.0e-4
  layer_decay: 0.7
  ema: 0.99
  ema_warmup: true
train:
  batch_size: 32
eval:
  every: 1ep
