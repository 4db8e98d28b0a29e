# Give --objective.teacher. These are the settings of big_vision's BiT student, on a ViT.
about:
  summary: Patient distillation from a teacher's probabilities, with no labels
  source: Beyer et al., arXiv 2106.05237
  published: 82.8, for a ResNet-50 from a teacher of 83.0
  note: It has not been reproduced here.
model:
  name: B/16
objective:
  name: distill
  match: soft
  temperature: 1.0
augment:
  crop_scale: [0.05, 1.0]
  crop_by: height
  mixup: 1.0
optim:
  name: adamw
  lr: 3.0e-3  # the ViT paper's for this batch. The ResNet has 0.03, and a decay of 0.01.
  weight_decay: 0.1
  clip: 1.0
train:
  batch_size: 4096
  duration: 1200ep
  warmup: 5000
