# From the ViT paper, at a small size: training with no labels, scored by few-shot probes.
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
  random weights:
    <<: &probed {model.pool: mean, fewshot.every: 100%, train.duration: 800}
    optim.lr: 0
    train.duration: 1
  masked_patch: {<<: *probed, objective.name: masked_patch}
  mae: {<<: *probed, objective.name: mae, objective.decoder_depth: 2}
