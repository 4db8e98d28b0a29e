about:
  summary: Next-pixel prediction on ImageNet-1k's images at 32 px
  source: Chen et al., Generative Pretraining from Pixels, ICML 2020
  published: 2.0614 nats a pixel
  note: It has not been reproduced here. Its learning rate is a choice of this project.
extends: igpt/s
model:
  name: iGPT-M/1
optim:
  lr: 1.0e-3
