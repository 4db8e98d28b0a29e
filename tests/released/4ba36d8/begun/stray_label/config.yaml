ds_config: zero2
init: null
init_ema: false
plugins: []
model:
  name: B/16
  image_size: 8
  patch_size: 4
  drop_remainder: false
  depth: 1
  width: 8
  heads: 2
  mlp: gelu
  mlp_size: null
  resnet_stages: []
  resnet_width: 1.0
  num_classes: 151
  pre_logits: false
  head_activation: null
  pool: token
  class_token: null
  registers: 0
  pre_norm: false
  final_norm: true
  fc_norm: false
  positions: learned
  class_position: true
  antialias_positions: true
  rope_base: 100.0
  rope_rescale: 1.0
  gelu: exact
  patch_bias: true
  qkv_bias: true
  proj_bias: true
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
  class_weights: 0.0
data:
  source: shards
  train:
  - photos
  val: []
  labels: stray.csv
  val_labels: null
  task: null
  train_list: null
  val_list: null
  label_column: null
  key_column: null
  label_field: null
  image_field: null
  classes: null
  weights: []
  balance: 0.0
  target_mean: []
  target_std: []
  subset: null
  images_per_class: null
  subset_seed: 0
  run_length: 1
  max_undecodable: null
  timeout: 60s
  retries: 10
  disk_cache: null
  disk_cache_gb: 200.0
  decode_side: null
  augment_on: auto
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
  crop_by: area
  crop_padding: null
  flip: 0.5
  vertical_flip: 0.0
  quarter_turns: false
  rotation: 0.0
  rand_augment: null
  three_augment: false
  color_jitter: 0.0
  saturation_jitter: null
  hue_jitter: 0.0
  jitter_probability: 1.0
  grey: 0.0
  blur: 0.0
  blur_radius: 2.0
  solarise: 0.0
  erase: 0.0
  mixup: 0.0
  cutmix: 0.0
  mix_probability: 1.0
  repeats: 1
  transform: null
optim:
  name: adamw
  lr: 0.01
  final_lr: 0.0
  schedule: cosine
  timescale: null
  weight_decay: 0.1
  layer_decay: 1.0
  head_lr_scale: 1.0
  clip: 1.0
  ema: null
  ema_warmup: false
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
train:
  batch_size: 12
  micro_batch_size: null
  duration: 10
  warmup: 3
  cooldown: 0
  early_sizes: []
  early_sizes_until: []
  patch_dropout_until: null
  seed: 0
  compile: null
  cuda_graphs: false
  fp8: false
  max_skipped: 20
  deterministic: false
  stall_timeout: 15min
finetune:
  head: auto
  final_norm: keep
  normalisation: null
checkpoint:
  every: 30min
  keep: 1
  milestones: []
eval:
  every: null
  knn: null
  knn_bank: 100000
  linear_probe: false
  sets: []
  set_labels: []
  own_classes: []
  best_by: null
  patience: null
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
  diagnostics: 500
  sinks: []
