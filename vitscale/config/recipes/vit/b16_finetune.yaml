# For CIFAR the paper takes 10,000 steps, and for Pets or Flowers 500, at 0.001 to 0.03.
about:
  summary: Fine-tuning on ImageNet-1k at 384 px
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 77.9, 84.0, 84.2 from 1k, 21k, JFT
  note: It has not been reproduced here.
model:
  name: B/16
  image_size: 384
finetune:
  head: new
augment:
  crop_scale: [0.05, 1.0]
  crop_by: height
optim:
  name: sgd
  lr: 0.01  # the paper takes the best of 0.003 to 0.06
  momentum: 0.9
  schedule: cosine
  weight_decay: 0.0
  clip: 1.0
train:
  batch_size: 512
  duration: 20000
  warmup: 500
