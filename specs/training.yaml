# yaml-language-server: $schema=schema.json
# A model that learns to sort digits. `blockc.trainable` gives its module: see examples/train.py.
width: 64
layers: 12
embeddings: {vocab: 10}
positions: {kind: learned, size: 8}
block:
  norm: {placement: pre}
  attention: {heads: 4}
  ffn: {ratio: 2}
final_norm: true
head: {kind: token_classification, labels: 10}
# None of this reaches a compiled graph.
training:
  dropout: 0.02
  ffn_dropout: 0.02
  attention_dropout: 0.02
  stochastic_depth: 0.02
  init: xavier
  output_gain: 1  # 0.01 starts each block near the identity
