# The first Gemma.
model_type: gemma
extends: llama
config:
  vocab_size: 256000
  hidden_size: 3072
  num_hidden_layers: 28
  num_attention_heads: 16
  num_key_value_heads: 16
  head_dim: 256
  intermediate_size: 24576
  hidden_act: gelu_pytorch_tanh
  max_position_embeddings: 8192
  tie_word_embeddings: true
require:
  hidden_activation: [gelu_pytorch_tanh]
  use_bidirectional_attention: [false]
spec:
  embeddings: {scale: = hidden_size ** 0.5}
  block:
    # The published configs say `gelu` and mean its approximation.
    ffn: {activation: = "geglu_tanh" if hidden_act == "gelu" else gated(hidden_act)}
# Each norm stores its gain less 1.
layout:
  map:
    layers.{i}.attention.norm: {name: "layers.{i}.input_layernorm", plus: 1}
    layers.{i}.ffn.norm: {name: "layers.{i}.post_attention_layernorm", plus: 1}
    final_norm: {name: norm, plus: 1}
examples:
  - {intermediate_size: 40, num_key_value_heads: 1, head_dim: 16, hidden_act: gelu, rope_theta: 500, attention_bias: true}
