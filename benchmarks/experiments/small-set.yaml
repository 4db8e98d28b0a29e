# DINOv2-S on a small, imbalanced set. The last step's weights are scored, so the test images
# choose nothing.
method: probes_and_fine_tuning
result: own-data-small-set
data:
  train: {split: train, per_class: [128, 96, 64, 48, 32, 16, 12, 8, 6, 6]}
  val: {split: t10k, per_class: [50, 50, 50, 50, 50, 50, 50, 50, 50, 50]}
at_once: 1
settings:
  model.image_size: 112
  data.workers: 0
  train.duration: 10ep
  eval.every: null
fine_tuning:
  recipe: finetune_small
  init: facebook/dinov2-small
arms:
  finetune_small: {}
  LoRA: {model.lora_rank: 4}
