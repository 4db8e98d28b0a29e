about:
  summary: Next-pixel prediction on ImageNet-1k's images at 32 px
  source: Chen et al., Generative Pretraining from Pixels, ICML 2020
  published: 2.0466 nats a pixel, and 60.3 by a linear probe
  note: It has not been reproduced here. Its learning rate is a choice of this project.
extends: igpt/s
model:
  name: iGPT-L/1
optim:
  lr: 1.0e-3
