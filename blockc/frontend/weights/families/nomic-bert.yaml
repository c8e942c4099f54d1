# BERT with rotary positions, a gated feed-forward, and no biases in its layers' projections.
model_type: nomic_bert
extends: bert
config:
  vocab_size: 30528
  hidden_act: silu
  max_position_embeddings: 2048
  head_dim: null
  rope_parameters: null
  rope_theta: 1000
# The published configs use the words of the authors' own code, and name that code in `auto_map`.
aliases:
  n_embd: hidden_size
  n_layer: num_hidden_layers
  n_head: num_attention_heads
  n_inner: intermediate_size
  layer_norm_epsilon: layer_norm_eps
  max_trained_positions: max_position_embeddings
  rotary_emb_base: rope_theta
require:
  activation_function: [swiglu]
  causal: [false]
  mlp_fc1_bias: [false]
  mlp_fc2_bias: [false]
  parallel_block: [false]
  prenorm: [false]
  qkv_proj_bias: [false]
  rotary_emb_fraction: [1]
  rotary_emb_interleaved: [false]
  scale_attn_by_inverse_layer_idx: [false]
  scale_attn_weights: [true]
  use_rms_norm: [false]
# `rotary_scaling_factor` acts only beyond `max_trained_positions`, which is the limit here.
harmless:
  - auto_map
  - dense_seq_output
  - fused_*
  - n_positions
  - pad_vocab_size_multiple
  - parallel_block_tied_norm
  - reorder_and_upcast_attn
  - rotary_scaling_factor
  - summary_*
  - use_flash_attn
  - use_xentropy
spec:
  positions: = rotary(rope_parameters, rope_theta, max_position_embeddings)
  block:
    attention: {head_size: = head_dim, bias: false}
    ffn: {activation: = gated(hidden_act), bias: false}
heads:
  question_answering: null
layout:
  prefix: nomic_bert.
  map:
    embeddings.norm: emb_ln
    layers.{i}.attention.query+key+value: encoder.layers.{i}.attn.Wqkv
    layers.{i}.attention.output: encoder.layers.{i}.attn.out_proj
    layers.{i}.attention.norm: encoder.layers.{i}.norm1
    layers.{i}.ffn.up: encoder.layers.{i}.mlp.fc11
    layers.{i}.ffn.gate: encoder.layers.{i}.mlp.fc12
    layers.{i}.ffn.down: encoder.layers.{i}.mlp.fc2
    layers.{i}.ffn.norm: encoder.layers.{i}.norm2
  heads:
    masked_language_model: {head.norm: cls.predictions.transform.layer_norm}
examples:
  - {intermediate_size: 40, hidden_act: gelu, head_dim: 12, type_vocab_size: 3, layer_norm_eps: 1e-2, rope_theta: 50}
