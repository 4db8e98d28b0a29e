# The architecture and the normalisation come with --init, so this serves every backbone.
about:
  summary: Object detection by Faster R-CNN on a ViT's last map, with no pyramid
  source: Beal et al., arXiv 2012.09958
  published: COCO AP 36.6 with B/16
  note: >-
    It has not been reproduced here. The paper has no code, so the four residual blocks, the two
    dense layers for regions, the optimiser and the schedule are this project's, and the thresholds
    are detectron2's. Patches don't overlap, and positions are resized bicubically. Images lie on a
    fixed square. LayerNorm replaces BatchNorm.
model:
  head: vit_frcnn
  image_size: 800  # rounded up to whole patches
  drop_path: 0.1
  drop_path_by_depth: linear
objective:
  name: faster_rcnn
augment:
  scale_jitter: [0.6, 1.6]
optim:
  name: adamw
  lr: 1.0e-4
  schedule: step
  weight_decay: 0.1
  layer_decay: 0.7
train:
  batch_size: 32
  duration: 24ep
  warmup: 1%
eval:
  every: 10%
