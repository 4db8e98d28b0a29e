extends: ../common.yaml
data.val: shards/val
fewshot.every: 5
fewshot.shots:
- 1
- 50
