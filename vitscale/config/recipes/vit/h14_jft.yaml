about:
  summary: Pre-training with the settings for JFT-300M
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 88.0 fine-tuned
  note: It has not been reproduced here.
extends: vit/l16_jft
model:
  name: H/14
optim:
  lr: 3.0e-4
