# Fine-tune Google's ImageNet-21k B/16 on a little data, beside training from scratch.
method: each_rate
data:
  train: {split: train, images: 2000}
  val: {split: t10k, images: 1000}
at_once: 1
settings:
  ds_config: zero0
  model.image_size: 64
  augment.crop_scale: null
  data.center_crop: 1.0
  data.workers: 0
  optim.weight_decay: 0.05
  train.batch_size: 32
  train.duration: 80
  train.warmup: 10
  eval.every: null
arms:
  fine-tuned:
    settings: {init: google/vit-base-patch16-224-in21k}
    rates: [2.0e-4]
  from scratch:  # It gets two rates, so that it doesn't lose by its tuning.
    settings: {}
    rates: [1.0e-4, 3.0e-4]
