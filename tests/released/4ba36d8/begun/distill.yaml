extends: ../common.yaml
data.val: shards/val
objective.name: distill
objective.teacher: model
objective.label_weight: 0.5
