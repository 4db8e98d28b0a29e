extends: ../common.yaml
train.warmup: 100
