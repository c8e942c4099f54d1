# yaml-language-server: $schema=schema.json
# A small Mixtral: each token goes through two of eight feed-forward networks.
width: 256
layers: 2
embeddings: {vocab: 1000}
positions: {kind: rotary}
block:
  norm: {kind: rms}
  attention: {heads: 4, kv_heads: 2, causal: true, bias: false}
  ffn:
    activation: swiglu
    hidden: 512  # of each expert
    bias: false
    experts: {count: 8, top_k: 2, renormalize: true}
final_norm: true
head: {kind: language_model}
limits: {sequence: 512}
