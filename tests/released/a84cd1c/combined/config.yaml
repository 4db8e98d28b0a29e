ds_config: zero2
init: null
init_ema: false
model:
  name: B/16
  image_size: 16
  patch_size: 4
  depth: 1
  width: 8
  heads: 2
  mlp_size: null
  resnet_stages: []
  resnet_width: 1.0
  num_classes: 3
  pre_logits: false
  pool: token
  class_token: null
  fc_norm: false
  positions: learned
  class_position: true
  gelu: exact
  norm_eps: 1.0e-06
  qk_norm: false
  layer_scale: null
  initialisation: xavier
  freeze: null
  dropout: 0.0
  drop_path: 0.0
  drop_path_by_depth: constant
  patch_dropout: 0.0
  attention: auto
  recompute: auto
  recompute_blocks: null
objective:
  name: supervised
  loss: cross_entropy
  smoothing: 0.0
  mask_ratio: null
  normalise_pixels: true
  decoder_depth: null
  decoder_width: null
  decoder_heads: null
data:
  train:
  - packed
  val: []
  labels: combined.csv
  val_labels: null
  label_column: null
  key_column: null
  label_field: null
  image_field: null
  classes: null
  subset: null
  images_per_class: null
  subset_seed: 0
  run_length: 1
  max_undecodable: null
  timeout: 60s
  retries: 10
  workers: 0
  mean:
  - 0.5
  - 0.5
  - 0.5
  std:
  - 0.5
  - 0.5
  - 0.5
  interpolation: bilinear
  center_crop: 0.875
  resize: crop
augment:
  crop_scale:
  - 0.08
  - 1.0
  crop_ratio:
  - 0.75
  - 1.3333333333333333
  crop_padding: null
  flip: 0.5
  rand_augment: null
  three_augment: false
  color_jitter: 0.0
  erase: 0.0
  mixup: 0.0
  cutmix: 0.0
  mix_probability: 1.0
  repeats: 1
optim:
  name: adamw
  lr: 0.001
  final_lr: 0.0
  schedule: cosine
  weight_decay: 0.1
  layer_decay: 1.0
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  momentum: 0.9
  clip: 1.0
  ema: null
train:
  batch_size: 6
  micro_batch_size: null
  duration: 10
  warmup: 3
  seed: 0
  compile: null
  max_skipped: 20
  deterministic: false
  stall_timeout: 15min
finetune:
  head: auto
checkpoint:
  every: 30min
  keep: 2
eval:
  every: null
fewshot:
  every: null
  train: []
  val: []
  shots:
  - 1
  - 5
  - 10
  - 25
  draws: 3
  ridge: 1024.0
log:
  every: 1
