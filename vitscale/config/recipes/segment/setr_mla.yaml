about:
  summary: Semantic segmentation by SETR's multi-level aggregation
  source: Zheng et al., arXiv 2012.15840
  published: ADE20K mIoU 48.64 from ViT-L/16, or 50.28 with scales and flips
  note: It has not been reproduced here, and departs from the paper as segment/setr_naive does.
extends: segment/setr_naive
model:
  head: setr_mla
