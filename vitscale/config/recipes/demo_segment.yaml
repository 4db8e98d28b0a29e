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
train:
  batch_size: 16
  duration: 400
