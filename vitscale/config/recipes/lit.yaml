# The image tower and its preprocessing come with --init.
about:
  summary: LiT, which trains a new text tower to read a frozen image tower
  source: Zhai et al., arXiv 2111.07991
  published: 73.9% zero-shot on ImageNet with B/16, and a text tower that starts as BERT
  note: The published accuracy has not been reproduced here, where the text tower starts anew.
model:
  freeze: all
text:
  depth: 12
  width: 768
  heads: 12
  context: 32
  tokenizer: google-bert/bert-base-uncased
  vocabulary: 30522
objective:
  name: contrastive
finetune:
  head: new
augment:
  crop_scale: null
  flip: 0
optim:
  lr: 1.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.01
train:
  batch_size: 16384
  duration: 55000
  warmup: 5%
