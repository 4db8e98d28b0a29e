about:
  summary: Fine-tuning CLIP's vision tower
  source: This project, for Radford et al., arXiv 2103.00020
extends: finetune
finetune:
  normalisation: clip
