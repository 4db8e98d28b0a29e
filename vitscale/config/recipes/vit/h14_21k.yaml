about:
  summary: Pre-training on ImageNet-21k, with B's settings
  source: Dosovitskiy et al., arXiv 2010.11929
  published: 85.1 fine-tuned, from settings that aren't given
  note: It has not been reproduced here.
extends: vit/b16_21k
model:
  name: H/14
