# yaml-language-server: $schema=schema.json
# DeBERTa v2's layers: relative positions meet queries and keys, and the first layer has a convolution.
width: 128
layers: 2
embeddings: {vocab: 1000, norm: true}
block:
  norm: {placement: post, eps: 1e-7}
  attention: {heads: 4, scale: 0.102, disentangled: {distance: 128, buckets: 32, norm: true}}
overrides:
  - {layers: 0, convolution: {size: 3, activation: gelu}}
head: {kind: question_answering}
limits: {sequence: 256}
