about:
  summary: CLIP's ViT-L/14, from images and captions
  published: 72.8% zero-shot on ImageNet, by open_clip on LAION-400M
extends: clip/b16
model:
  name: L/14
  projection: 768
text:
  width: 768
  heads: 12
