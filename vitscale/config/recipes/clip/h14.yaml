about:
  summary: CLIP's ViT-H/14, from images and captions
  source: Cherti et al., arXiv 2212.07143
  published: 78.0% zero-shot on ImageNet, after 32 billion samples of LAION-2B
extends: clip/b16
model:
  name: H/14
  projection: 1024
text:
  depth: 24
  width: 1024
  heads: 16
train:
  batch_size: 81920  # the paper's 79,104, rounded to divide among 2^n ranks
  duration: 390625  # 32 billion samples
  warmup: 10000
