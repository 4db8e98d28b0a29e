# This recipe is underneath any run that is given no data.
about:
  summary: A tiny model for the drawn demo shapes
model:
  image_size: 32
  patch_size: 8
  depth: 3
  width: 64
  heads: 4
data:
  center_crop: 1.0
augment:
  crop_scale: [0.8, 1.0]
optim:
  lr: 2.0e-3
  weight_decay: 0.05
train:
  batch_size: 96  # divides among 1, 2, 3, 4, 6 or 8 ranks
  duration: 300
  warmup: 10%
  compile: false  # compiling would take longer than the run
eval:
  every: 100
