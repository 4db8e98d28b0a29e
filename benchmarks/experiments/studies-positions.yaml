# From the ViT paper, at a small size: the kinds of position embedding.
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
  learned: {}
  none: {model.positions: none}
  2d: {model.positions: 2d}
  relative: {model.positions: relative}
  sincos: {model.positions: sincos}
