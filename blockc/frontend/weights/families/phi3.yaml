# Phi-3, Phi-3.5 and Phi-4.
model_type: phi3
extends: llama
config:
  vocab_size: 32064
  hidden_size: 3072
  intermediate_size: 8192
  max_position_embeddings: 4096
  original_max_position_embeddings: 4096
  rms_norm_eps: 1e-5
  partial_rotary_factor: 1
  sliding_window: null
require:
  full_attn_mod: [1]
  interpolate_factor: [1]
  lm_head_bias: [false]
# Its published code was moved into transformers.
harmless: [auto_map]
spec:
  positions: >-
    = rotary(rope_scaling or rope_parameters, rope_theta, max_position_embeddings, partial_rotary_factor,
    original_max_position_embeddings, renamed={"su": "longrope", "yarn": "longrope"})
  block:
    attention: {window: = sliding_window}
layout:
  map:
    layers.{i}.attention.query+key+value: layers.{i}.self_attn.qkv_proj
    layers.{i}.ffn.gate+up: layers.{i}.mlp.gate_up_proj
examples:
  - intermediate_size: 40
    num_key_value_heads: 2
    sliding_window: 5
    partial_rotary_factor: 0.5
    original_max_position_embeddings: 40
    rope_scaling: {type: longrope, short_factor: [1.5, 3.0], long_factor: [4.0, 9.0]}
