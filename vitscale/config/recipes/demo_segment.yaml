about:
  summary: A tiny model that segments the drawn demo shapes
extends: demo
model:
  head: setr_pup
  head_width: 32
  image_size: 64
objective:
  name: segment
augment:
  scale_jitter: [0.5, 2.0]
  crop_scale: [0.08, 1.0]  # back at its default, since scale_jitter replaces it
train:
  batch_size: 16
  duration: 400
