# GTE v1.5 and mGTE: BERT with rotary positions and a gated feed-forward.
model_type: gte
extends: bert
# The published configs call it `new`, and name the authors' own code in `auto_map`.
found_in: {new: {}}
config:
  vocab_size: 250048
  max_position_embeddings: 8192
  type_vocab_size: 1
  rope_parameters: null
  rope_scaling: null
  rope_theta: 160000
require:
  layer_norm_type: [layer_norm]
  logn_attention_scale: [false]
  pack_qkv: [true]
  position_embedding_type: [rope]
harmless: [auto_map, logn_attention_clip1, unpad_inputs, use_memory_efficient_attention]
# Its `ntk` scaling multiplies the base by the factor, and divides every frequency by factor ** (2 / head size).
let:
  ntk: = rope_scaling.factor if rope_scaling and rope_scaling.get("type") == "ntk" and rope_scaling | length == 2 else 1
  linear: {rope_type: linear, factor: = ntk ** (2 * num_attention_heads / hidden_size)}
spec:
  embeddings: {token_types: = type_vocab_size or none}
  positions: = rotary(linear if ntk != 1 else rope_scaling or rope_parameters, rope_theta * ntk, max_position_embeddings)
  block:
    ffn: {activation: = gated(hidden_act), bias: down}
heads:
  question_answering: null
  masked_language_model: {dense: {activation: gelu}}
layout:
  prefix: [gte., new.]
  map:
    layers.{i}.attention.query+key+value: encoder.layer.{i}.attention.qkv_proj
    layers.{i}.attention.output: encoder.layer.{i}.attention.o_proj
    layers.{i}.attention.norm: encoder.layer.{i}.attn_ln
    layers.{i}.ffn.up+gate: encoder.layer.{i}.mlp.up_gate_proj
    layers.{i}.ffn.down: encoder.layer.{i}.mlp.down_proj
    layers.{i}.ffn.norm: encoder.layer.{i}.mlp_ln
  heads:
    masked_language_model: {head.dense: lm_head.dense, head.norm: lm_head.norm, head.output: lm_head.decoder}
  ignore: [lm_head]
examples:
  - {intermediate_size: 40, hidden_act: silu, type_vocab_size: 0, layer_norm_eps: 1e-2, rope_theta: 50}
