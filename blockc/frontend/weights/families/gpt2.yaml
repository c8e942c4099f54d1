model_type: gpt2
config:
  vocab_size: 50257
  n_embd: 768
  n_layer: 12
  n_head: 12
  n_inner: null
  n_positions: 1024
  activation_function: gelu_new
  layer_norm_epsilon: 1e-5
  scale_attn_weights: true
  scale_attn_by_inverse_layer_idx: false
  tie_word_embeddings: true
aliases:
  hidden_size: n_embd
  num_hidden_layers: n_layer
  num_attention_heads: n_head
  max_position_embeddings: n_positions
require:
  is_causal: [true]
  is_decoder: [true, false]
  n_special: [0]
harmless: [n_ctx, predict_special_tokens, reorder_and_upcast_attn, summary_*]
let:
  scale: = (n_embd / n_head) ** -0.5 if scale_attn_weights else 1
spec:
  width: = n_embd
  layers: = n_layer
  embeddings: {vocab: = vocab_size}
  positions: {kind: learned, size: = n_positions}
  block:
    norm: {kind: layer, placement: pre, eps: = layer_norm_epsilon}
    attention:
      heads: = n_head
      causal: true
      scale: = scale / (layer + 1) if scale_attn_by_inverse_layer_idx else none if scale_attn_weights else 1
    ffn: {activation: = plain(activation_function), hidden: = n_inner or 4 * n_embd}
  final_norm: true
  limits: {sequence: = n_positions}
heads:
  language_model: {tied: = tie_word_embeddings}
  sequence_classification: {pool: last, bias: false}
  token_classification: {}
layout:
  prefix: transformer.
  map:
    embeddings.token: wte
    embeddings.position: wpe
    layers.{i}.attention.norm: h.{i}.ln_1
    layers.{i}.attention.query+key+value: {name: "h.{i}.attn.c_attn", transpose: true}
    layers.{i}.attention.output: {name: "h.{i}.attn.c_proj", transpose: true}
    layers.{i}.ffn.norm: h.{i}.ln_2
    layers.{i}.ffn.up: {name: "h.{i}.mlp.c_fc", transpose: true}
    layers.{i}.ffn.down: {name: "h.{i}.mlp.c_proj", transpose: true}
    final_norm: ln_f
    head.output: [lm_head, score, classifier]
  # Older checkpoints store the causal mask.
  ignore: [h.*.attn.bias, h.*.attn.masked_bias]
examples:
  - {scale_attn_by_inverse_layer_idx: true, layer_norm_epsilon: 1e-2}
  - {n_inner: 40, activation_function: gelu, scale_attn_weights: false, tie_word_embeddings: false}
