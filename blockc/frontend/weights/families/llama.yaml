# Llama 1 to 3, and the many models with its layers: SmolLM2, TinyLlama.
model_type: llama
config:
  vocab_size: 32000
  hidden_size: 4096
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: null
  head_dim: null
  intermediate_size: 11008
  hidden_act: silu
  max_position_embeddings: 2048
  rms_norm_eps: 1e-6
  attention_bias: false
  mlp_bias: false
  rope_parameters: null
  rope_scaling: null
  rope_theta: 10000
  tie_word_embeddings: false
require:
  is_causal: [true]
  partial_rotary_factor: [1]
  rope_interleaved: [false]
harmless: [is_llama_config, max_sequence_length, pretraining_tp]
spec:
  width: = hidden_size
  layers: = num_hidden_layers
  embeddings: {vocab: = vocab_size}
  positions: = rotary(rope_scaling or rope_parameters, rope_theta, max_position_embeddings)
  block:
    norm: {kind: rms, placement: pre, eps: = rms_norm_eps}
    attention:
      heads: = num_attention_heads
      kv_heads: = num_key_value_heads
      head_size: = head_dim
      causal: true
      bias: = attention_bias
    ffn: {activation: = gated(hidden_act), hidden: = intermediate_size, bias: = mlp_bias}
  final_norm: true
  limits: {sequence: = max_position_embeddings}
heads:
  language_model: {tied: = tie_word_embeddings}
  sequence_classification: {pool: last, bias: false}
  token_classification: {}
layout:
  prefix: model.
  map:
    embeddings.token: embed_tokens
    layers.{i}.attention.norm: layers.{i}.input_layernorm
    layers.{i}.attention.query: layers.{i}.self_attn.q_proj
    layers.{i}.attention.key: layers.{i}.self_attn.k_proj
    layers.{i}.attention.value: layers.{i}.self_attn.v_proj
    layers.{i}.attention.output: layers.{i}.self_attn.o_proj
    layers.{i}.ffn.norm: layers.{i}.post_attention_layernorm
    layers.{i}.ffn.gate: layers.{i}.mlp.gate_proj
    layers.{i}.ffn.up: layers.{i}.mlp.up_proj
    layers.{i}.ffn.down: layers.{i}.mlp.down_proj
    final_norm: norm
    head.output: [lm_head, score]
  # Older checkpoints store the frequencies.
  ignore: ["*rotary_emb.inv_freq"]
examples:
  - intermediate_size: 40
    num_key_value_heads: 2
    head_dim: 16
    rms_norm_eps: 1e-2
    rope_theta: 500
    rope_scaling:
      {rope_type: llama3, factor: 8.0, low_freq_factor: 1.0, high_freq_factor: 3.0, original_max_position_embeddings: 24}
    tie_word_embeddings: true
  - {intermediate_size: 40, hidden_act: gelu, attention_bias: true, mlp_bias: true}
