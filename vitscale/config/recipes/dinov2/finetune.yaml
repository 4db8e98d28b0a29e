about:
  summary: Fine-tuning DINOv2, with or without registers
  source: This project, for Oquab et al., arXiv 2304.07193
extends: finetune
model:
  image_size: 224  # a fifth of the patches of its own 518 px
finetune:
  normalisation: imagenet
