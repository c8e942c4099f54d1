model_type: qwen3
extends: qwen2
config:
  head_dim: 128
spec:
  block:
    attention: {bias: = attention_bias, qk_norm: true}
layout:
  map:
    layers.{i}.attention.query_norm: layers.{i}.self_attn.q_norm
    layers.{i}.attention.key_norm: layers.{i}.self_attn.k_norm
examples:
  - intermediate_size: 40
    num_key_value_heads: 2
    head_dim: 16
    attention_bias: true
    rms_norm_eps: 1e-2
    use_sliding_window: true
    sliding_window: 5
    layer_types: [sliding_attention, full_attention, sliding_attention]
    tie_word_embeddings: true
