about:
  summary: A tiny image-text pair for the drawn demo shapes
extends: demo
model:
  projection: 32
text:
  depth: 2
  width: 32
  heads: 2
  context: 12
  tokenizer: google-bert/bert-base-uncased
objective:
  name: contrastive
train:
  duration: 400
eval:
  prompts: ["a drawing of a {}", "a {}"]
