# Do the rules for divergence and collapse stop the sick runs, and only those?
#
# Each recipe keeps its objective, augmentation and optimiser, on a tiny model. The rules get a
# tenth of their shortest default patience, so a false alarm is likelier than in real use.
method: endings
data:
  train: {split: train, images: 10000}
  easy: {split: t10k, per_class: [0, 500, 0, 0, 0, 0, 0, 0, 500, 0]}
settings:
  ds_config: zero0
  data.workers: 0
  eval.every: null
  log.sinks: []
  log.every: 1
  log.diagnostics: null
  train.batch_size: 32
  train.duration: 600
  train.warmup: 10%
  train.max_spike: 50
  checkpoint.allow_changes: true
small_model:
  model.image_size: 28
  model.patch_size: 7
  model.depth: 2
  model.width: 48
  model.heads: 2
  model.mlp_size: 96
# This run is trained first, as runs/source, for the arms that start from a model.
source: {recipe: fashion_mnist, train.duration: 1500}

# An arm's recipe is its name, unless it gives one. Each of its attempts resumes the one before.
arms:
  dino/s16:
    attempts:
      - &dino
        objective.name: dino
        objective.local_crops: 2
        objective.teacher_momentum: null
        train.batch_size: 16
  dinov2/l16:
    attempts:
      - <<: &dinov2
          <<: *dino
          objective.koleo_group: 16
          objective.local_crops: 0
          optim.lr: 2.0e-3
        train.batch_size: 48
        model.layer_scale: 0.1
  dinov2/adapt:
    attempts: [{<<: *dino, init: runs/source, train.warmup: 20%}]
  DINO whose loss rises with the temperature:
    recipe: fashion_mnist
    attempts: [{<<: *dino, objective.teacher_temperature: "0.02,0.07", optim.lr: 1.0e-3}]
  vit/b16: {}
  vit/b16_finetune: &tuned
    attempts: [{init: runs/source}]
  vit/b16_masked_patch: {}
  deit3/b16: {}
  deit3/b16_finetune: *tuned
  deit3/h14_fast:
    attempts: [{checkpoint.milestones: [], optim.timescale: 300}]
  big_vision/s16: {}
  mae/b16: {}
  mae/b16_finetune: *tuned
  distill/b16:
    attempts: [{objective.teacher: runs/source}]
  finetune: *tuned
  Muon:
    recipe: fashion_mnist
    attempts: [{optim.name: muon}]
  a warm-up of 90%:
    recipe: fashion_mnist
    attempts: [{train.warmup: 90%, optim.lr: 1.0e-2}]
  a spike that recovers:
    recipe: fashion_mnist
    attempts: [{train.stop_at: 300}, {train.stop_at: 305, optim.lr: 0.05}, {}]
  a change of resolution:
    recipe: fashion_mnist
    attempts: [{train.early_sizes: [14, 21]}]
  a change of mixture:
    recipe: fashion_mnist
    attempts:
      - {data.train: [easy, train], data.weights: [20, 1], train.stop_at: 300}
      - {data.train: [easy, train], data.weights: [1, 20]}
  mixup that is switched on:
    recipe: fashion_mnist
    attempts: [{train.stop_at: 300}, {augment.mixup: 1.0}]
  a cool-down:
    recipe: fashion_mnist
    attempts: [{optim.schedule: constant, train.cooldown: 20%}]
  fine-tuning at batch 8:
    recipe: finetune_small
    attempts: [{init: runs/source, train.batch_size: 8}]
  fine-tuning at batch 8, to a loss near 0:
    recipe: fashion_mnist
    attempts: [{init: runs/source, train.batch_size: 8, data.train: easy, objective.smoothing: 0}]

  a rate that wrecks the model:
    sick: true
    recipe: fashion_mnist
    attempts: [{train.stop_at: 300}, {optim.lr: 1.0}]
  a rate that rises until the loss climbs:
    sick: true
    recipe: fashion_mnist
    attempts: [{train.warmup: 100%, optim.lr: 0.3}]
  MAE at a rate that wrecks it:
    sick: true
    recipe: mae/b16
    attempts: [{train.stop_at: 300}, {optim.lr: 3.0, optim.schedule: constant}]
  DINO at too high a rate:
    sick: true
    recipe: fashion_mnist
    attempts: [{<<: *dino, optim.lr: 0.3}]
  DINO with Sinkhorn at too high a rate:
    sick: true
    recipe: fashion_mnist
    attempts: [{<<: *dino, optim.lr: 0.3, objective.sinkhorn: true}]
  DINOv2 whose targets fade at batch 16:
    sick: true
    recipe: dinov2/l16
    attempts: [*dinov2]
  DINO whose teacher is not sharpened:
    sick: true
    recipe: fashion_mnist
    attempts: [{<<: *dino, objective.teacher_temperature: "0.2,0.2"}]
