# DINOv2, with or without registers: a ViT with LayerScale, whose positions are resized to the image.
model_type: [dinov2, dinov2_with_registers]
extends: vit
config:
  model_type: null
  layer_norm_eps: 1e-6
  patch_size: 14
  mlp_ratio: 4
  use_swiglu_ffn: false
  num_register_tokens: 4
# The first three are for training, and the others for reading inner layers as a backbone.
harmless:
  - drop_path_rate
  - layerscale_value
  - use_mask_token
  - apply_layernorm
  - out_features
  - out_indices
  - reshape_hidden_states
  - stage_names
let:
  has_registers: = model_type == "dinov2_with_registers"
  hidden: = (hidden_size * mlp_ratio) | int
spec:
  patches: {registers: = num_register_tokens if has_registers else none}
  positions: {resize: = "bicubic_antialiased" if has_registers else "bicubic"}
  block:
    ffn:
      activation: = "swiglu" if use_swiglu_ffn else plain(hidden_act)
      hidden: = (hidden * 2 // 3 + 7) // 8 * 8 if use_swiglu_ffn else hidden
    layer_scale: true
heads:
  pooling: {pool: first}
  sequence_classification: null  # it reads two poolings side by side
layout:
  prefix: [dinov2., dinov2_with_registers.]
  map:
    embeddings.registers: embeddings.register_tokens
    layers.{i}.attention.norm: encoder.layer.{i}.norm1
    layers.{i}.attention.query: ["encoder.layer.{i}.attention.attention.query", "encoder.layer.{i}.attention.q_proj"]
    layers.{i}.attention.key: ["encoder.layer.{i}.attention.attention.key", "encoder.layer.{i}.attention.k_proj"]
    layers.{i}.attention.value: ["encoder.layer.{i}.attention.attention.value", "encoder.layer.{i}.attention.v_proj"]
    layers.{i}.attention.output: ["encoder.layer.{i}.attention.output.dense", "encoder.layer.{i}.attention.o_proj"]
    layers.{i}.attention.layer_scale: encoder.layer.{i}.layer_scale1.lambda1
    layers.{i}.ffn.norm: encoder.layer.{i}.norm2
    layers.{i}.ffn.up: encoder.layer.{i}.mlp.fc1
    layers.{i}.ffn.gate+up: encoder.layer.{i}.mlp.weights_in
    layers.{i}.ffn.down: ["encoder.layer.{i}.mlp.fc2", "encoder.layer.{i}.mlp.weights_out"]
    layers.{i}.ffn.layer_scale: encoder.layer.{i}.layer_scale2.lambda1
  ignore: [embeddings.mask_token]
examples:
  - {mlp_ratio: 2, hidden_act: relu, layer_norm_eps: 1e-2, image_size: 12, patch_size: 4, num_channels: 2}
  - {use_swiglu_ffn: true, image_size: 8, patch_size: 2, num_register_tokens: 1}
