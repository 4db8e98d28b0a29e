# From the ViT paper, at a small size: a class token or the mean of the patches, at two rates.
method: scores_and_flops
data:
  train: {split: train}
  val: {split: t10k, images: 2000}
seeds: [0, 1, 2]
settings:
  recipe: fashion_mnist
  model.image_size: 32
  model.patch_size: 8
  data.workers: 0
  train.batch_size: 64
  train.duration: 300
  eval.every: null
arms:
  token, 2e-3: {}
  token, 7e-4: {optim.lr: 7.0e-4}
  mean, 2e-3: {model.pool: mean}
  mean, 7e-4: {model.pool: mean, optim.lr: 7.0e-4}
