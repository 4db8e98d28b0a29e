extends: ../common.yaml
data.train: described
