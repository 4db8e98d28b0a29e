extends: ../common.yaml
data.train: photos
data.balance: 0.5
augment.erase: 0.5
