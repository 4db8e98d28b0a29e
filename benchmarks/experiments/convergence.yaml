# Train the shipped recipe under ZeRO-2, and score all 10,000 test images after each epoch.
method: curve
data:
  train: {split: train}
  val: {split: t10k}
ranks: 2
at_once: 1
settings:
  recipe: fashion_mnist
  ds_config: zero2
