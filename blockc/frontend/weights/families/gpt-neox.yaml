# GPT-NeoX and Pythia.
model_type: gpt_neox
config:
  vocab_size: 50432
  hidden_size: 6144
  num_hidden_layers: 44
  num_attention_heads: 64
  intermediate_size: 24576
  hidden_act: gelu
  max_position_embeddings: 2048
  layer_norm_eps: 1e-5
  use_parallel_residual: true
  attention_bias: true
  rope_parameters: null
  rope_scaling: null
  rotary_emb_base: 10000
  rotary_pct: 0.25
  tie_word_embeddings: false
# Late in version 4, transformers wrote each of these under both names.
aliases: {rope_theta: rotary_emb_base, partial_rotary_factor: rotary_pct}
require:
  is_causal: [true]
  is_decoder: [true, false]
spec:
  width: = hidden_size
  layers: = num_hidden_layers
  embeddings: {vocab: = vocab_size}
  positions: = rotary(rope_scaling or rope_parameters, rotary_emb_base, max_position_embeddings, rotary_pct)
  block:
    norm:
      kind: layer
      placement: = "parallel" if use_parallel_residual else "pre"
      eps: = layer_norm_eps
    attention: {heads: = num_attention_heads, causal: true, bias: = attention_bias}
    ffn: {activation: = plain(hidden_act), hidden: = intermediate_size}
  final_norm: true
  limits: {sequence: = max_position_embeddings}
heads:
  language_model: {tied: = tie_word_embeddings}
  sequence_classification: {pool: last, bias: false}
  token_classification: {}
layout:
  prefix: gpt_neox.
  map:
    embeddings.token: embed_in
    layers.{i}.attention.norm: layers.{i}.input_layernorm
    layers.{i}.attention.query+key+value: {name: "layers.{i}.attention.query_key_value", by_head: true}
    layers.{i}.attention.output: layers.{i}.attention.dense
    layers.{i}.ffn.norm: layers.{i}.post_attention_layernorm
    layers.{i}.ffn.up: layers.{i}.mlp.dense_h_to_4h
    layers.{i}.ffn.down: layers.{i}.mlp.dense_4h_to_h
    final_norm: final_layer_norm
    head.output: [embed_out, lm_head, score, classifier]
  # Older checkpoints store the causal mask and the frequencies.
  ignore: [layers.*.attention.bias, layers.*.attention.masked_bias, "*rotary_emb.inv_freq"]
examples:
  - {intermediate_size: 40, rotary_pct: 0.5, rotary_emb_base: 50, layer_norm_eps: 1e-2}
  - intermediate_size: 40
    hidden_act: gelu_fast
    use_parallel_residual: false
    attention_bias: false
    tie_word_embeddings: true
    rope_scaling: {type: linear, factor: 2.0}
