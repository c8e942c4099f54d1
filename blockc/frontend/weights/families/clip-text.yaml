# CLIP's text tower.
model_type: clip_text_model
found_in:
  clip: {config: text_config, inherits: [projection_dim], head: pooling}
classes: {none: CLIPTextModel, pooling: CLIPTextModelWithProjection}
config:
  vocab_size: 49408
  hidden_size: 512
  num_hidden_layers: 12
  num_attention_heads: 8
  intermediate_size: 2048
  hidden_act: quick_gelu
  max_position_embeddings: 77
  layer_norm_eps: 1e-5
  projection_dim: 512
  eos_token_id: 49407
spec:
  width: = hidden_size
  layers: = num_hidden_layers
  embeddings: {vocab: = vocab_size}
  positions: {kind: learned, size: = max_position_embeddings}
  block:
    norm: {kind: layer, placement: pre, eps: = layer_norm_eps}
    attention: {heads: = num_attention_heads, causal: true}
    ffn: {activation: = plain(hidden_act), hidden: = intermediate_size}
  final_norm: true
  limits: {sequence: = max_position_embeddings}
heads:
  # The first configs wrongly say 2, and transformers then takes the highest id for the end of the text.
  pooling:
    pool: = "highest_id" if eos_token_id == 2 else "end_token"
    end_token: = none if eos_token_id == 2 else eos_token_id
    dense: {size: = projection_dim, bias: false}
layout:
  prefix: text_model.
  map:
    embeddings.token: embeddings.token_embedding
    embeddings.position: embeddings.position_embedding
    layers.{i}.attention.norm: encoder.layers.{i}.layer_norm1
    layers.{i}.attention.query: encoder.layers.{i}.self_attn.q_proj
    layers.{i}.attention.key: encoder.layers.{i}.self_attn.k_proj
    layers.{i}.attention.value: encoder.layers.{i}.self_attn.v_proj
    layers.{i}.attention.output: encoder.layers.{i}.self_attn.out_proj
    layers.{i}.ffn.norm: encoder.layers.{i}.layer_norm2
    layers.{i}.ffn.up: encoder.layers.{i}.mlp.fc1
    layers.{i}.ffn.down: encoder.layers.{i}.mlp.fc2
    final_norm: final_layer_norm
    head.dense: text_projection
  ignore: [embeddings.position_ids, text_projection, vision_model, visual_projection, logit_scale]
examples:
  - {intermediate_size: 40, layer_norm_eps: 1e-2, projection_dim: 12, eos_token_id: 9}
  - {intermediate_size: 40, hidden_act: gelu, projection_dim: 12, eos_token_id: 2}
