about:
  summary: Fine-tuning SigLIP's or SigLIP 2's vision tower
  source: This project, for Zhai et al., arXiv 2303.15343
extends: finetune
finetune:
  normalisation: inception
