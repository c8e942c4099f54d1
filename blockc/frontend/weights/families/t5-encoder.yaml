# T5's encoder alone, as in sentence-t5 and GTR.
model_type: t5
found_in: {t5: {}}
classes: {none: T5EncoderModel}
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
harmless: [is_encoder_decoder, num_decoder_layers, scale_decoder_outputs]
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
spec:
  width: = d_model
  layers: = num_layers
  embeddings: {vocab: = vocab_size}
  block: {norm: = norm, attention: = attention, ffn: = ffn}
  final_norm: true
  limits: {sequence: = n_positions}
layout:
  map:
    embeddings.token: [shared, encoder.embed_tokens]
    layers.{i}.attention.norm: encoder.block.{i}.layer.0.layer_norm
    layers.{i}.attention.query: encoder.block.{i}.layer.0.SelfAttention.q
    layers.{i}.attention.key: encoder.block.{i}.layer.0.SelfAttention.k
    layers.{i}.attention.value: encoder.block.{i}.layer.0.SelfAttention.v
    layers.{i}.attention.output: encoder.block.{i}.layer.0.SelfAttention.o
    layers.{i}.attention.relative_bias: encoder.block.{i}.layer.0.SelfAttention.relative_attention_bias
    layers.{i}.ffn.norm: encoder.block.{i}.layer.1.layer_norm
    layers.{i}.ffn.gate: encoder.block.{i}.layer.1.DenseReluDense.wi_0
    layers.{i}.ffn.up: ["encoder.block.{i}.layer.1.DenseReluDense.wi", "encoder.block.{i}.layer.1.DenseReluDense.wi_1"]
    layers.{i}.ffn.down: encoder.block.{i}.layer.1.DenseReluDense.wo
    final_norm: encoder.final_layer_norm
  ignore: [decoder, lm_head]
examples:
  - d_model: 32
    d_kv: 12
    d_ff: 40
    num_layers: 3
    num_heads: 3
    relative_attention_num_buckets: 12
    relative_attention_max_distance: 20
    layer_norm_epsilon: 1e-2
    feed_forward_proj: gated-silu
    n_positions: 64
