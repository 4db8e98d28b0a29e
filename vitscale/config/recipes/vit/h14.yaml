about:
  summary: Pre-training on ImageNet-1k, with B's settings
  source: Dosovitskiy et al., arXiv 2010.11929
  published: None; the paper has no such run
  note: It has not been reproduced here.
extends: vit/b16
model:
  name: H/14
