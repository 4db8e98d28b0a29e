# Both towers, the tokenizer, the loss and the preprocessing come with --init.
about:
  summary: Adapting a published CLIP or SigLIP to your own captions
  source: This project
  published: none
  note: Its accuracy is unknown.
objective:
  name: contrastive
augment:
  crop_scale: [0.8, 1.0]
  flip: 0
optim:
  lr: 1.0e-5
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 0.1
train:
  batch_size: 256
  duration: 5ep
  warmup: 10%
eval:
  every: 10%
