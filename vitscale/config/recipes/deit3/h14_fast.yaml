# docs/reference/benchmarks.md has the study behind it, and its predicted cost.
about:
  summary: deit3/h14 with patch dropout, and a cool-down that can branch
  source: After Touvron et al., arXiv 2204.07118
  published: Unknown
  note: Nobody has trained it, so its accuracy is unknown.
extends: deit3/h14
model:
  patch_dropout: 0.5
optim:
  schedule: rsqrt
  timescale: 400ep
train:
  cooldown: 20%
  patch_dropout_until: 80%
checkpoint:
  milestones: [160ep, 320ep]  # for runs of 200 and 400 epochs
