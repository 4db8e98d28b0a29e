# Attention patterns on a grid of 8 x 8. Each arm gets as many steps as make its FLOPs equal.
method: scores_and_flops
data:
  train: {split: train}
  val: {split: t10k, images: 2000}
seeds: [0, 1, 2]
settings:
  recipe: fashion_mnist
  model.image_size: 32
  model.patch_size: 4
  model.width: 64
  model.pool: mean
  data.workers: 0
  train.batch_size: 32
  train.duration: 400
  eval.every: null
arms:
  global: {}
  window: {model.block_attention: window, model.window: 4, train.duration: 448}
  window and strided:
    {model.block_attention: [window, strided], model.window: 4, train.duration: 454}
  # A grid this small is one tile, so a neighbourhood saves nothing.
  neighbourhood: {model.block_attention: neighbourhood, model.window: 3}
  axial: {model.block_attention: axial, train.duration: 457}
  ViTDet's:
    model.block_attention: window
    model.window: 4
    model.global_blocks: [-1]
    model.decomposed_positions: true
    train.duration: 404
