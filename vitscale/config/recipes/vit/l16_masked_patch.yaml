about:
  summary: Masked patch prediction, with B's settings
  source: Dosovitskiy et al., arXiv 2010.11929
  published: None; the paper has no such run
  note: It has not been reproduced here.
extends: vit/b16_masked_patch
model:
  name: L/16
