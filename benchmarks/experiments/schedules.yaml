# Accuracy against FLOPs, for the schedules that save compute.
method: schedules
data:
  train: {split: train, images: 25600}
  val: {split: t10k, images: 5000}
seeds: [0, 1, 2]
lengths: [200, 400, 800]
settings:
  recipe: fashion_mnist
  model.patch_size: 4
  model.width: 64
  data.workers: 0
  train.batch_size: 64
  train.warmup: 40
  eval.every: null
arms:
  progressive resolution: &progressive
    train.early_sizes: [16, 20]
    train.early_sizes_until: [40%, 70%]
  patch dropout: &dropout
    model.patch_dropout: 0.5
    train.patch_dropout_until: 80%
  both:
    <<: [*dropout, *progressive]
cool_down: {optim.schedule: rsqrt, optim.timescale: 400}
cool_down_fraction: 0.2
