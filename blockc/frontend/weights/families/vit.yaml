# The Vision Transformer.
model_type: vit
config:
  hidden_size: 768
  num_hidden_layers: 12
  num_attention_heads: 12
  intermediate_size: 3072
  hidden_act: gelu
  layer_norm_eps: 1e-12
  image_size: 224
  patch_size: 16
  num_channels: 3
require:
  qkv_bias: [true]
harmless: [encoder_stride, pooler_*]
let:
  sides: = [image_size, image_size] if image_size is number else image_size
spec:
  width: = hidden_size
  layers: = num_hidden_layers
  patches: {size: = patch_size, image: = image_size, channels: = num_channels}
  positions:
    kind: learned
    size: = (sides[0] // patch_size) * (sides[1] // patch_size) + 1
  block:
    norm: {kind: layer, placement: pre, eps: = layer_norm_eps}
    attention: {heads: = num_attention_heads, causal: false}
    ffn: {activation: = plain(hidden_act), hidden: = intermediate_size}
  final_norm: true
heads:
  sequence_classification: {pool: first}
# The second names are those that transformers 5 has in memory, and so in peft's adapters.
layout:
  prefix: vit.
  map:
    embeddings.patch: embeddings.patch_embeddings.projection
    embeddings.class_token: embeddings.cls_token
    embeddings.position: embeddings.position_embeddings
    layers.{i}.attention.norm: ["encoder.layer.{i}.layernorm_before", "layers.{i}.layernorm_before"]
    layers.{i}.attention.query: ["encoder.layer.{i}.attention.attention.query", "layers.{i}.attention.q_proj"]
    layers.{i}.attention.key: ["encoder.layer.{i}.attention.attention.key", "layers.{i}.attention.k_proj"]
    layers.{i}.attention.value: ["encoder.layer.{i}.attention.attention.value", "layers.{i}.attention.v_proj"]
    layers.{i}.attention.output: ["encoder.layer.{i}.attention.output.dense", "layers.{i}.attention.o_proj"]
    layers.{i}.ffn.norm: ["encoder.layer.{i}.layernorm_after", "layers.{i}.layernorm_after"]
    layers.{i}.ffn.up: ["encoder.layer.{i}.intermediate.dense", "layers.{i}.mlp.fc1"]
    layers.{i}.ffn.down: ["encoder.layer.{i}.output.dense", "layers.{i}.mlp.fc2"]
    final_norm: layernorm
    head.output: classifier
  ignore: [pooler.*]
examples:
  - {intermediate_size: 40, hidden_act: relu, layer_norm_eps: 1e-2, image_size: [8, 12], patch_size: 4, num_channels: 2}
