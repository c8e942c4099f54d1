model_type: gemma2
extends: llama
config:
  vocab_size: 256000
  hidden_size: 2304
  num_hidden_layers: 26
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  intermediate_size: 9216
  hidden_activation: gelu_pytorch_tanh
  max_position_embeddings: 8192
  query_pre_attn_scalar: 256
  sliding_window: 4096
  layer_types: null
  attn_logit_softcapping: 50
  final_logit_softcapping: 30
  tie_word_embeddings: true
require:
  use_bidirectional_attention: [false]
harmless: [sliding_window_size]
spec:
  embeddings: {scale: = hidden_size ** 0.5}
  block:
    norm: {placement: sandwich}
    attention:
      scale: = query_pre_attn_scalar ** -0.5
      window: = sliding_window if is_sliding(layer_types, layer, layer is even) else none
      softcap: = attn_logit_softcapping
    ffn: {activation: = gated(hidden_activation)}
heads:
  language_model: {softcap: = final_logit_softcapping}
# Each norm stores its gain less 1.
layout:
  map:
    layers.{i}.attention.norm: {name: "layers.{i}.input_layernorm", plus: 1}
    layers.{i}.attention.output_norm: {name: "layers.{i}.post_attention_layernorm", plus: 1}
    layers.{i}.ffn.norm: {name: "layers.{i}.pre_feedforward_layernorm", plus: 1}
    layers.{i}.ffn.output_norm: {name: "layers.{i}.post_feedforward_layernorm", plus: 1}
    final_norm: {name: norm, plus: 1}
examples:
  - intermediate_size: 40
    num_key_value_heads: 2
    head_dim: 16
    query_pre_attn_scalar: 5
    sliding_window: 5
    attn_logit_softcapping: 2.0
    final_logit_softcapping: 3.0
  - intermediate_size: 40
    head_dim: 8
    hidden_activation: silu
    sliding_window: 4
    layer_types: [full_attention, sliding_attention, sliding_attention]
    attn_logit_softcapping: null
    final_logit_softcapping: null
    tie_word_embeddings: false
