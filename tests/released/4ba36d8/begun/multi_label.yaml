extends: ../common.yaml
data.train: tagged
augment.mixup: 0.8
