# iGPT at a small size: a linear probe on each block, beside MAE's and random weights'.
method: probes_by_block
data:
  train: {split: train}
  bank: {split: train, images: 2000}
  val: {split: t10k, images: 2000}
seeds: [0, 1, 2]
settings:
  model.image_size: 14
  model.depth: 6
  model.width: 48
  model.heads: 2
  model.pool: mean
  augment.crop_scale: null
  data.workers: 0
  train.warmup: 10%
  eval.every: null
arms:
  iGPT: &igpt
    recipe: igpt/s
    model.palette: 16
    train.batch_size: 16
    train.duration: 800
  iGPT, random weights: {<<: *igpt, optim.lr: 0, train.duration: 1}
  MAE: &mae
    recipe: fashion_mnist
    model.patch_size: 2
    model.positions: sincos
    objective.name: mae
    objective.decoder_depth: 2
    train.batch_size: 64
    train.duration: 800
  MAE, random weights: {<<: *mae, optim.lr: 0, train.duration: 1}
