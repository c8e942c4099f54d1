# DeBERTa v2 and v3.
model_type: deberta-v2
extends: bert
config:
  vocab_size: 128100
  hidden_size: 1536
  num_hidden_layers: 24
  num_attention_heads: 24
  intermediate_size: 6144
  type_vocab_size: 0
  layer_norm_eps: 1e-7
  embedding_size: null
  attention_head_size: null
  position_biased_input: true
  relative_attention: false
  max_relative_positions: -1
  position_buckets: -1
  pos_att_type: null
  norm_rel_ebd: none
  share_att_key: false
  conv_kernel_size: 0
  conv_act: tanh
  pooler_hidden_act: gelu
require:
  conv_groups: [1]
harmless: [legacy]
let:
  head_size: = attention_head_size or hidden_size // num_attention_heads
  terms: = ["c2p", "p2c"] | select("in", (pos_att_type or "") | string | lower) | list
  table:
    distance: = max_relative_positions if max_relative_positions > 0 else max_position_embeddings
    buckets: = position_buckets if position_buckets > 0 else none
    terms: = terms[0] if terms | length == 1 else none
    norm: = "layer_norm" in norm_rel_ebd | lower
    separate: = not share_att_key
  convolution: {size: = conv_kernel_size, activation: = plain(conv_act)}
spec:
  width: = hidden_size if embedding_size in (none, hidden_size) else unmodelled("an `embedding_size` of its own")
  embeddings: {token_types: = type_vocab_size or none}
  positions: '= {"kind": "learned", "size": max_position_embeddings} if position_biased_input else none'
  block:
    attention:
      head_size: = head_size
      scale: = (head_size * (1 + terms | length)) ** -0.5
      disentangled: = table if relative_attention and terms else none
    convolution: = convolution if conv_kernel_size > 0 and layer == 0 else none
heads:
  sequence_classification: {dense: {activation: = plain(pooler_hidden_act)}}
layout:
  prefix: deberta.
  map:
    layers.{i}.attention.query: encoder.layer.{i}.attention.self.query_proj
    layers.{i}.attention.key: encoder.layer.{i}.attention.self.key_proj
    layers.{i}.attention.value: encoder.layer.{i}.attention.self.value_proj
    layers.{i}.attention.position_query: encoder.layer.{i}.attention.self.pos_query_proj
    layers.{i}.attention.position_key: encoder.layer.{i}.attention.self.pos_key_proj
    layers.{i}.attention.relative_positions: encoder.rel_embeddings
    layers.{i}.attention.relative_norm: encoder.LayerNorm
    layers.{i}.convolution: encoder.conv.conv
    layers.{i}.convolution_norm: encoder.conv.LayerNorm
  heads:
    masked_language_model:
      head.dense: [cls.predictions.transform.dense, lm_predictions.lm_head.dense]
      head.norm: [cls.predictions.transform.LayerNorm, lm_predictions.lm_head.LayerNorm]
      head.output.bias: [cls.predictions.decoder.bias, cls.predictions.bias, lm_predictions.lm_head.bias]
  # What only pretraining uses, and tables that the config turns off.
  ignore:
    - lm_predictions
    - mask_predictions
    - "*._weight"
    - embeddings.position_embeddings
    - encoder.rel_embeddings
    - encoder.LayerNorm
examples:
  - intermediate_size: 40
    position_biased_input: false
    relative_attention: true
    max_relative_positions: 20
    position_buckets: 8
    pos_att_type: p2c|c2p
    norm_rel_ebd: layer_norm
    share_att_key: true
    conv_kernel_size: 3
    conv_act: gelu
    layer_norm_eps: 1e-2
  - intermediate_size: 40
    type_vocab_size: 2
    relative_attention: true
    max_relative_positions: 9
    pos_att_type: [p2c]
    pooler_hidden_act: relu
    legacy: false
