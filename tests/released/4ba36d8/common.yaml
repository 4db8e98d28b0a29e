checkpoint: {keep: 1}
data: {train: shards/train, workers: 0}
eval: {every: null}
log:
  every: 1
  sinks: []
model: {depth: 1, heads: 2, image_size: 8, patch_size: 4, width: 8}
optim: {lr: 0.01}
train: {batch_size: 12, duration: 10, warmup: 3}
