# Do the options that trade precision for speed still converge?
method: scores
data:
  train: {split: train, images: 25600}
  val: {split: t10k, images: 5000}
ranks: 2
at_once: 1
seeds: [0, 1, 2]
settings:
  recipe: fashion_mnist
  train.duration: 400
  train.warmup: 40
  train.batch_size: 64
  model.layer_scale: 0.1
  eval.every: null
arms:
  fp32:
    ds_config: {zero_optimization: {stage: 2}}
  bf16 autocast:
    ds_config: &autocast {torch_autocast: {enabled: true}, zero_optimization: {stage: 2}}
  bf16 reduction:
    ds_config: {<<: *autocast, communication_data_type: bf16}
  FP8:
    ds_config: *autocast
    train.fp8: true
