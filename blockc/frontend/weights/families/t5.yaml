# T5, T5 1.1 and Flan-T5.
model_type: t5
config:
  vocab_size: 32128
  d_model: 512
  d_kv: 64
  d_ff: 2048
  num_layers: 6
  num_heads: 8
  relative_attention_num_buckets: 32
  relative_attention_max_distance: 128
  layer_norm_epsilon: 1e-6
  feed_forward_proj: relu
  dense_act_fn: null
  is_gated_act: null
  n_positions: null
  num_decoder_layers: null
  pad_token_id: 0
  decoder_start_token_id: null
  scale_decoder_outputs: null
  tie_word_embeddings: true
require:
  is_encoder_decoder: [true]
let:
  function: = dense_act_fn or ("gelu_new" if feed_forward_proj == "gated-gelu" else feed_forward_proj.split("-")[-1])
  is_gated: = feed_forward_proj.startswith("gated-") if is_gated_act is none else is_gated_act
  norm: {kind: rms, placement: pre, eps: = layer_norm_epsilon}
  attention:
    heads: = num_heads
    head_size: = d_kv
    scale: 1
    causal: false
    bias: false
    relative_bias: {buckets: = relative_attention_num_buckets, distance: = relative_attention_max_distance}
  ffn: {activation: = gated(function) if is_gated else plain(function), hidden: = d_ff, bias: false}
  # The first T5 ties its output and scales what that reads. The later ones do neither.
  is_first: = tie_word_embeddings if scale_decoder_outputs is none else scale_decoder_outputs
spec:
  width: = d_model
  layers: = num_decoder_layers or num_layers
  embeddings:
    vocab: = vocab_size
    start: = pad_token_id if decoder_start_token_id is none else decoder_start_token_id
  block:
    norm: = norm
    attention: = dict(attention, causal=true)
    cross_attention: {head_size: = d_kv, scale: 1}
    ffn: = ffn
  final_norm: true
  encoder:
    layers: = num_layers
    embeddings: {vocab: = vocab_size}
    tied: true
    block: {norm: = norm, attention: = attention, ffn: = ffn}
    final_norm: true
  limits: {sequence: = n_positions}
heads:
  language_model: {tied: = is_first, scale: = d_model ** -0.5 if is_first else none}
layout:
  map:
    encoder.embeddings.token: [shared, encoder.embed_tokens]
    encoder.layers.{i}.attention.norm: encoder.block.{i}.layer.0.layer_norm
    encoder.layers.{i}.attention.query: encoder.block.{i}.layer.0.SelfAttention.q
    encoder.layers.{i}.attention.key: encoder.block.{i}.layer.0.SelfAttention.k
    encoder.layers.{i}.attention.value: encoder.block.{i}.layer.0.SelfAttention.v
    encoder.layers.{i}.attention.output: encoder.block.{i}.layer.0.SelfAttention.o
    encoder.layers.{i}.attention.relative_bias: encoder.block.{i}.layer.0.SelfAttention.relative_attention_bias
    encoder.layers.{i}.ffn.norm: encoder.block.{i}.layer.1.layer_norm
    encoder.layers.{i}.ffn.gate: encoder.block.{i}.layer.1.DenseReluDense.wi_0
    encoder.layers.{i}.ffn.up:
      - encoder.block.{i}.layer.1.DenseReluDense.wi
      - encoder.block.{i}.layer.1.DenseReluDense.wi_1
    encoder.layers.{i}.ffn.down: encoder.block.{i}.layer.1.DenseReluDense.wo
    encoder.final_norm: encoder.final_layer_norm
    embeddings.token: [shared, decoder.embed_tokens]
    layers.{i}.attention.norm: decoder.block.{i}.layer.0.layer_norm
    layers.{i}.attention.query: decoder.block.{i}.layer.0.SelfAttention.q
    layers.{i}.attention.key: decoder.block.{i}.layer.0.SelfAttention.k
    layers.{i}.attention.value: decoder.block.{i}.layer.0.SelfAttention.v
    layers.{i}.attention.output: decoder.block.{i}.layer.0.SelfAttention.o
    layers.{i}.attention.relative_bias: decoder.block.{i}.layer.0.SelfAttention.relative_attention_bias
    layers.{i}.cross_attention.norm: decoder.block.{i}.layer.1.layer_norm
    layers.{i}.cross_attention.query: decoder.block.{i}.layer.1.EncDecAttention.q
    layers.{i}.cross_attention.key: decoder.block.{i}.layer.1.EncDecAttention.k
    layers.{i}.cross_attention.value: decoder.block.{i}.layer.1.EncDecAttention.v
    layers.{i}.cross_attention.output: decoder.block.{i}.layer.1.EncDecAttention.o
    layers.{i}.ffn.norm: decoder.block.{i}.layer.2.layer_norm
    layers.{i}.ffn.gate: decoder.block.{i}.layer.2.DenseReluDense.wi_0
    layers.{i}.ffn.up: ["decoder.block.{i}.layer.2.DenseReluDense.wi", "decoder.block.{i}.layer.2.DenseReluDense.wi_1"]
    layers.{i}.ffn.down: decoder.block.{i}.layer.2.DenseReluDense.wo
    final_norm: decoder.final_layer_norm
    head.output: [lm_head, shared]
  # The first checkpoints hold a table that cross-attention never reads.
  ignore: [decoder.block.0.layer.1.EncDecAttention.relative_attention_bias]
examples:
  - d_model: 32
    d_kv: 12
    d_ff: 40
    num_layers: 3
    num_decoder_layers: 2
    num_heads: 3
    relative_attention_num_buckets: 12
    relative_attention_max_distance: 20
    layer_norm_epsilon: 1e-2
    feed_forward_proj: gated-gelu
    decoder_start_token_id: 3
    n_positions: 64
    tie_word_embeddings: false
  - {d_model: 32, d_kv: 8, d_ff: 40, num_layers: 2, num_heads: 4, decoder_start_token_id: 0, n_positions: 160}
