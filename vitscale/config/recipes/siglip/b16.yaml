about:
  summary: SigLIP's ViT-B/16, with a sigmoid loss for each image and caption
  source: Zhai et al., arXiv 2303.15343
  published: 76.2% zero-shot on ImageNet, by the released model, from WebLI, which is private
  note: The published accuracy has not been reproduced here, and may be of a longer run.
model:
  name: B/16
  pool: attention
  gelu: tanh
text:
  depth: 12
  width: 768
  heads: 12
  context: 64
  causal: false
  gelu: tanh
  norm_eps: 1.0e-6
  loss: sigmoid
  tokenizer: google/siglip-base-patch16-224
  vocabulary: 32000
objective:
  name: contrastive
data:
  interpolation: bicubic
  center_crop: 1.0
  resize: squash
augment:
  crop_scale: null
  flip: 0
optim:
  lr: 1.0e-3
  betas: [0.9, 0.95]
  weight_decay: 0.1
train:
  batch_size: 32768
  duration: 275000  # 9 billion samples
  warmup: 3%
