# The architecture and the normalisation come with --init, so this serves every backbone.
about:
  summary: A one-stage detector that learns from a few hundred images
  source: This project, with the task-aligned assignment of Feng et al., arXiv 2108.07755
  published: none
  note: Tried with DINOv2-S on BCCD only. Its accuracy is unknown on COCO.
model:
  head: one_stage
  head_width: 128
  nms_iou: 0.6
  image_size: 640  # rounded up to whole patches
objective:
  name: one_stage
augment:
  scale_jitter: [0.6, 1.6]
  color_jitter: 0.3
  hue_jitter: 0.02
  jitter_probability: 0.5
optim:
  name: adamw
  lr: 1.0e-4
  final_lr: 1.0e-6
  weight_decay: 0.05
  layer_decay: 0.8
  head_lr_scale: 10  # it is new, and the backbone's rate would hardly move it
train:
  batch_size: 16
  duration: 50ep
  warmup: 10%
eval:
  every: 10%
