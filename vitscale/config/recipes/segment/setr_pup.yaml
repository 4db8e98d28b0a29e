about:
  summary: Semantic segmentation by SETR's progressive upsampling
  source: Zheng et al., arXiv 2012.15840
  published: ADE20K mIoU 48.62 from ViT-L/16, or 50.09 with scales and flips
  note: It has not been reproduced here, and departs from the paper as segment/setr_naive does.
extends: segment/setr_naive
model:
  head: setr_pup
