# DINO, Muon and distillation, each beside its baseline at its own best learning rate.
method: best_rate
result: methods-accuracy
data:
  train: {split: train}
  val: {split: t10k}
seeds: [0, 1, 2]
settings:
  recipe: fashion_mnist
  ds_config: zero0
  data.workers: 0
  eval.every: null
  log.sinks: []
  log.diagnostics: null
  train.batch_size: 64
  train.duration: 1000
  model.width: 64
  model.depth: 3
teacher:
  model.width: 96
  model.depth: 4
  optim.name: muon
  optim.lr: 3.0e-3
  train.batch_size: 128
arms:
  DINO:
    settings:
      <<: &knn {eval.knn: 20, eval.knn_bank: 10000}
      objective.name: dino
      objective.local_crops: 2
      augment.flip: 0.5
    rates: [3.0e-4, 1.0e-3, 3.0e-3]
    metric: val_knn_top1
  MAE:
    settings: {<<: *knn, objective.name: mae, model.positions: sincos}
    rates: &rates [1.0e-3, 3.0e-3, 1.0e-2]
    metric: val_knn_top1
  random weights:
    settings: {<<: *knn, objective.name: mae, train.duration: 1, train.warmup: 0}
    rates: [0]
    metric: val_knn_top1
  AdamW:
    settings: {}
    rates: *rates
  Muon:
    settings: {optim.name: muon}
    rates: *rates
  student alone:
    settings: &student {model.width: 48, model.depth: 2, data.subset: 0.05, augment.mixup: 1.0}
    rates: *rates
  distilled student:
    settings: {<<: *student, objective.name: distill, objective.teacher: runs/teacher}
    rates: *rates
