extends: ../common.yaml
data.val: shards/val
eval.every: 2
optim.ema: 0.9
model.drop_path: 0.3
