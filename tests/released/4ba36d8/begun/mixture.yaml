extends: ../common.yaml
data.train:
- shards/train
- photos
data.weights:
- 3
- 1
