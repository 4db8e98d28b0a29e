extends: ../common.yaml
data.val: shards/train
