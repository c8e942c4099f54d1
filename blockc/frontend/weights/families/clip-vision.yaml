# CLIP's image tower.
model_type: clip_vision_model
found_in:
  clip: {config: vision_config, inherits: [projection_dim], head: pooling}
classes: {none: CLIPVisionModel, pooling: CLIPVisionModelWithProjection}
config:
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  hidden_act: quick_gelu
  layer_norm_eps: 1e-5
  image_size: 224
  patch_size: 32
  num_channels: 3
  projection_dim: 512
spec:
  width: = hidden_size
  layers: = num_hidden_layers
  patches: {size: = patch_size, image: = image_size, channels: = num_channels, bias: false, norm: true}
  positions: {kind: learned, size: = (image_size // patch_size) ** 2 + 1}
  block:
    norm: {kind: layer, placement: pre, eps: = layer_norm_eps}
    attention: {heads: = num_attention_heads, causal: false}
    ffn: {activation: = plain(hidden_act), hidden: = intermediate_size}
heads:
  pooling: {pool: first, input_norm: true, dense: {size: = projection_dim, bias: false}}
layout:
  prefix: vision_model.
  map:
    embeddings.patch: embeddings.patch_embedding
    embeddings.class_token: embeddings.class_embedding
    embeddings.position: embeddings.position_embedding
    embeddings.norm: pre_layrnorm
    layers.{i}.attention.norm: encoder.layers.{i}.layer_norm1
    layers.{i}.attention.query: encoder.layers.{i}.self_attn.q_proj
    layers.{i}.attention.key: encoder.layers.{i}.self_attn.k_proj
    layers.{i}.attention.value: encoder.layers.{i}.self_attn.v_proj
    layers.{i}.attention.output: encoder.layers.{i}.self_attn.out_proj
    layers.{i}.ffn.norm: encoder.layers.{i}.layer_norm2
    layers.{i}.ffn.up: encoder.layers.{i}.mlp.fc1
    layers.{i}.ffn.down: encoder.layers.{i}.mlp.fc2
    head.input_norm: post_layernorm
    head.dense: visual_projection
  ignore: [embeddings.position_ids, post_layernorm, visual_projection, text_model, text_projection, logit_scale]
examples:
  - {intermediate_size: 40, layer_norm_eps: 1e-2, image_size: 12, patch_size: 4, num_channels: 2, projection_dim: 12}
