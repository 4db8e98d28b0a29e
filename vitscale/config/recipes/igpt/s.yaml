about:
  summary: Next-pixel prediction on ImageNet-1k's images at 32 px
  source: Chen et al., Generative Pretraining from Pixels, ICML 2020
  published: 2.0895 nats a pixel
  note: It has not been reproduced here. Its learning rate is a choice of this project.
model:
  name: iGPT-S/1
  image_size: 32
  palette: 512
  start_token: true
  pixel_head: true
  causal: true
  pool: mean
  norm: rms
  norm_eps: 1.0e-5
  gelu: quick
  qkv_bias: false
  proj_bias: false
  initialisation: normal
objective:
  name: next_pixel
data:
  center_crop: 1.0
augment:
  crop_scale: [0.6, 1.0]
  crop_ratio: [1.0, 1.0]
  flip: 0.0
optim:
  name: adamw
  lr: 3.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0
train:
  batch_size: 128
  duration: 1000000
  warmup: 1ep
