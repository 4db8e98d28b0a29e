about:
  summary: SigLIP's So400m/14, with a text tower of the same shape
  published: 82.2% zero-shot on ImageNet, by the released model, from WebLI, which is private
extends: siglip/b16
model:
  name: So400m/14
text:
  depth: 27
  width: 1152
  heads: 16
  mlp_size: 4304
