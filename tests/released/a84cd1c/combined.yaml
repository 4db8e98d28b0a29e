extends: common.yaml
model: {depth: 1, num_classes: null}
data: {train: packed, labels: combined.csv}
train: {batch_size: 6}
