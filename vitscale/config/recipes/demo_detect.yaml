about:
  summary: A tiny model that detects the drawn demo shapes
extends: demo
model:
  head: one_stage
  head_width: 32
  image_size: 64
objective:
  name: one_stage
augment:
  scale_jitter: [0.8, 1.25]
  crop_scale: [0.08, 1.0]  # back at its default, since scale_jitter replaces it
train:
  batch_size: 16
  duration: 600
eval:
  every: 200
