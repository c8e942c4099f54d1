# yaml-language-server: $schema=schema.json
# An embedder like T5's encoder, with narrow embeddings, LayerScale and two layers after the pooling.
width: 128
layers: 2
embeddings: {vocab: 1000, width: 32}
block:
  norm: {kind: rms}
  attention: {heads: 4, bias: false, relative_bias: {buckets: 32, distance: 128}}
  ffn: {activation: quick_gelu}
  layer_scale: true
final_norm: true
head:
  kind: pooling
  pool: max
  dense: [{size: 256, activation: tanh}, {size: 64, bias: false}]
  normalize: true
limits: {sequence: 512}
