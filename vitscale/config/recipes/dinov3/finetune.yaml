about:
  summary: Fine-tuning DINOv3
  source: This project, for Simeoni et al., arXiv 2508.10104
extends: finetune
model:
  image_size: 256
  rope_rescale: 2  # as in its pre-training
finetune:
  normalisation: imagenet
