about:
  summary: CLIP's ViT-B/16, from images and captions
  source: Radford et al., arXiv 2103.00020, with open_clip's settings for LAION-400M
  published: 67.1% zero-shot on ImageNet, by open_clip on LAION-400M
  note: The published accuracy has not been reproduced here.
model:
  name: B/16
  projection: 512
  pre_norm: true
  patch_bias: false
  norm_eps: 1.0e-5
text:
  depth: 12
  width: 512
  heads: 8
  tokenizer: openai/clip-vit-base-patch32
objective:
  name: contrastive
data:
  mean: [0.48145466, 0.4578275, 0.40821073]
  std: [0.26862954, 0.26130258, 0.27577711]
  interpolation: bicubic
  center_crop: 1.0
augment:
  crop_scale: [0.9, 1.0]
  flip: 0  # a caption may say left or right, and an image may show writing
optim:
  lr: 5.0e-4
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 0.2
train:
  batch_size: 32768
  duration: 32ep
  warmup: 2000
