about:
  summary: Object detection by ViTDet, from MAE's weights
  source: Li et al., arXiv 2203.16527
  published: COCO box AP 55.5
  note: It has not been reproduced here. It departs from the paper as detect/vitdet_b16 does.
extends: detect/vitdet_b16
model:
  name: L/16
  block_attention: [window, window, window, window, window, global]
  drop_path: 0.4
optim:
  layer_decay: 0.8
