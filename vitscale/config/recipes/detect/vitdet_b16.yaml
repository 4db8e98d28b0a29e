about:
  summary: Object detection by ViTDet, from MAE's weights
  source: Li et al., arXiv 2203.16527
  published: COCO box AP 51.6
  note: >-
    It has not been reproduced here. The published model learns masks too, which adds to its box
    AP, and takes its boxes from the cropped masks. Regions are pooled from 2 x 2 samples a bin,
    and proposals are cut to the whole square, padding included. A pre-trained backbone keeps its
    class token, which the paper drops, because DINOv2's features are lost without it. Only weight
    matrices decay. It trains in bf16, not fp16.
model:
  name: B/16
  head: vitdet
  image_size: 1024  # rounded up to whole patches
  pool: mean  # From random weights, there is then no class token.
  final_norm: false
  fc_norm: false
  positions: learned
  block_attention: [window, window, global]
  window: 14
  pad_windows: true
  decomposed_positions: true
  drop_path: 0.1
  drop_path_by_depth: linear
objective:
  name: faster_rcnn
augment:
  scale_jitter: [0.1, 2.0]
optim:
  name: adamw
  lr: 1.0e-4
  schedule: step
  steps_at: [88.9%, 96.3%]
  weight_decay: 0.1
  layer_decay: 0.7
  clip: 0
train:
  batch_size: 64
  duration: 100ep
  warmup: 250
eval:
  every: 10%
