# RoBERTa without token types, and with one table of relative biases for all layers.
model_type: mpnet
extends: roberta
config:
  vocab_size: 30527
# transformers sorts distances into 32 buckets, and takes id 1 for padding, whatever the config says.
require:
  relative_attention_num_buckets: [32]
spec:
  embeddings: {token_types: null}
  positions: {offset: 2}
  block:
    attention: {relative_bias: {buckets: 32, distance: 128}}
  limits: {sequence: = max_position_embeddings - 2}
layout:
  prefix: mpnet.
  map:
    layers.{i}.attention.query: encoder.layer.{i}.attention.attn.q
    layers.{i}.attention.key: encoder.layer.{i}.attention.attn.k
    layers.{i}.attention.value: encoder.layer.{i}.attention.attn.v
    layers.{i}.attention.output: encoder.layer.{i}.attention.attn.o
    layers.{i}.attention.norm: encoder.layer.{i}.attention.LayerNorm
    layers.{i}.attention.relative_bias: encoder.relative_attention_bias
examples:
  - {intermediate_size: 40, hidden_act: relu, layer_norm_eps: 1e-2, max_position_embeddings: 160}
