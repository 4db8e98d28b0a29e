about:
  summary: Pre-training on ImageNet-21k at 126 px
  source: Touvron et al., arXiv 2204.07118
  published: 87.2 after deit3/h14_21k_finetune
  note: It has not been reproduced here.
extends: deit3/b16_21k
model:
  name: H/14
  image_size: 126
  drop_path: 0.5
train:
  duration: 90ep
