# An encoder and a decoder, both like BERT.
model_type: bart
config:
  vocab_size: 50265
  d_model: 1024
  encoder_layers: 12
  encoder_attention_heads: 16
  encoder_ffn_dim: 4096
  decoder_layers: 12
  decoder_attention_heads: 16
  decoder_ffn_dim: 4096
  activation_function: gelu
  max_position_embeddings: 1024
  scale_embedding: false
  decoder_start_token_id: 2
  tie_word_embeddings: true
require:
  is_encoder_decoder: [true]
  # Early configs state what sets BART apart from its relatives.
  add_bias_logits: [false]
  add_final_layer_norm: [false]
  extra_pos_embeddings: [2]
  normalize_before: [false]
  normalize_embedding: [true]
  static_position_embeddings: [false]
harmless: ["*_layerdrop", force_bos_token_to_be_generated, init_std, num_hidden_layers]
let:
  scale: = d_model ** 0.5 if scale_embedding else none
  positions: {kind: learned, size: = max_position_embeddings + 2, offset: 2}
spec:
  width: = d_model
  layers: = decoder_layers
  embeddings: {vocab: = vocab_size, scale: = scale, norm: true, start: = decoder_start_token_id}
  positions: = positions
  block:
    norm: {kind: layer, placement: post, eps: 1e-5}
    attention: {heads: = decoder_attention_heads, causal: true}
    cross_attention: {heads: = decoder_attention_heads}
    ffn: {activation: = plain(activation_function), hidden: = decoder_ffn_dim}
  encoder:
    layers: = encoder_layers
    embeddings: {vocab: = vocab_size, scale: = scale, norm: true}
    tied: = tie_word_embeddings
    positions: = positions
    block:
      norm: {kind: layer, placement: post, eps: 1e-5}
      attention: {heads: = encoder_attention_heads, causal: false}
      ffn: {activation: = plain(activation_function), hidden: = encoder_ffn_dim}
  limits: {sequence: = max_position_embeddings}
heads:
  language_model: {tied: = tie_word_embeddings, bias: true}
  sequence_classification: {pool: last, dense: {activation: tanh}}
layout:
  prefix: model.
  map:
    encoder.embeddings.token: [encoder.embed_tokens, shared]
    encoder.embeddings.position: encoder.embed_positions
    encoder.embeddings.norm: encoder.layernorm_embedding
    encoder.layers.{i}.attention.query: encoder.layers.{i}.self_attn.q_proj
    encoder.layers.{i}.attention.key: encoder.layers.{i}.self_attn.k_proj
    encoder.layers.{i}.attention.value: encoder.layers.{i}.self_attn.v_proj
    encoder.layers.{i}.attention.output: encoder.layers.{i}.self_attn.out_proj
    encoder.layers.{i}.attention.norm: encoder.layers.{i}.self_attn_layer_norm
    encoder.layers.{i}.ffn.up: encoder.layers.{i}.fc1
    encoder.layers.{i}.ffn.down: encoder.layers.{i}.fc2
    encoder.layers.{i}.ffn.norm: encoder.layers.{i}.final_layer_norm
    embeddings.token: [decoder.embed_tokens, shared]
    embeddings.position: decoder.embed_positions
    embeddings.norm: decoder.layernorm_embedding
    layers.{i}.attention.query: decoder.layers.{i}.self_attn.q_proj
    layers.{i}.attention.key: decoder.layers.{i}.self_attn.k_proj
    layers.{i}.attention.value: decoder.layers.{i}.self_attn.v_proj
    layers.{i}.attention.output: decoder.layers.{i}.self_attn.out_proj
    layers.{i}.attention.norm: decoder.layers.{i}.self_attn_layer_norm
    layers.{i}.cross_attention.query: decoder.layers.{i}.encoder_attn.q_proj
    layers.{i}.cross_attention.key: decoder.layers.{i}.encoder_attn.k_proj
    layers.{i}.cross_attention.value: decoder.layers.{i}.encoder_attn.v_proj
    layers.{i}.cross_attention.output: decoder.layers.{i}.encoder_attn.out_proj
    layers.{i}.cross_attention.norm: decoder.layers.{i}.encoder_attn_layer_norm
    layers.{i}.ffn.up: decoder.layers.{i}.fc1
    layers.{i}.ffn.down: decoder.layers.{i}.fc2
    layers.{i}.ffn.norm: decoder.layers.{i}.final_layer_norm
    head.dense: classification_head.dense
    head.output.weight: [lm_head.weight, classification_head.out_proj.weight]
    # Published checkpoints leave out a bias that training never touched.
    head.output.bias: {name: [final_logits_bias, classification_head.out_proj.bias], absent: 0}
  ignore: ["*coder.version", shared, final_logits_bias]
examples:
  - decoder_layers: 2
    decoder_attention_heads: 2
    encoder_ffn_dim: 40
    decoder_ffn_dim: 24
    activation_function: relu
    scale_embedding: true
    decoder_start_token_id: 3
  - {decoder_layers: 1, decoder_attention_heads: 4, encoder_ffn_dim: 40, decoder_ffn_dim: 40, tie_word_embeddings: false}
