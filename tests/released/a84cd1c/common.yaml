model: {image_size: 16, patch_size: 4, depth: 2, width: 8, heads: 2, num_classes: 7}
data: {train: shards, workers: 0}
train: {batch_size: 12, duration: 10, warmup: 3}
log: {every: 1}
eval: {every: null}
