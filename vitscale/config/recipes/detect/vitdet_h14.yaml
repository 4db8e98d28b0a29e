about:
  summary: Object detection by ViTDet, from MAE's weights
  source: Li et al., arXiv 2203.16527
  published: COCO box AP 56.7
  note: >-
    It has not been reproduced here. It departs from the paper as detect/vitdet_b16 does. It also
    keeps its patches of 14 at 980 px, where the paper resizes them to 16 at 1,024 px. The 70 x 70
    patches fill the same 25 windows, with no padding.
extends: detect/vitdet_b16
model:
  name: H/14
  image_size: 980
  block_attention: [window, window, window, window, window, window, window, global]
  drop_path: 0.5
optim:
  layer_decay: 0.9
train:
  duration: 75ep
