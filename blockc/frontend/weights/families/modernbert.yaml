model_type: modernbert
config:
  vocab_size: 50368
  hidden_size: 768
  num_hidden_layers: 22
  num_attention_heads: 12
  intermediate_size: 1152
  hidden_activation: gelu
  max_position_embeddings: 8192
  norm_eps: 1e-5
  norm_bias: false
  attention_bias: false
  mlp_bias: false
  local_attention: 128
  layer_types: null
  global_attn_every_n_layers: 3
  rope_parameters: null
  rope_scaling: null
  global_rope_theta: 160000
  local_rope_theta: 10000
  classifier_pooling: cls
  classifier_activation: gelu
  classifier_bias: false
  decoder_bias: true
  tie_word_embeddings: true
require:
  is_causal: [false]
  causal_mask: [false]
# Published configs carry `layer_norm_eps` and `position_embedding_type`, which the model never reads.
harmless:
  - deterministic_flash_attn
  - layer_norm_eps
  - position_embedding_type
  - reference_compile
  - repad_logits_with_grad
  - sparse_pred*
let:
  sliding: = is_sliding(layer_types, layer, layer % global_attn_every_n_layers)
  own_rope: = (rope_parameters or {}).get("sliding_attention" if sliding else "full_attention")
  theta: = local_rope_theta if sliding else global_rope_theta
spec:
  width: = hidden_size
  layers: = num_hidden_layers
  embeddings: {vocab: = vocab_size, norm: true}
  positions: = rotary(dict(own_rope or {}, **(rope_scaling or {})), theta, max_position_embeddings)
  block:
    norm: {kind: layer, placement: pre, eps: = norm_eps, bias: = norm_bias}
    attention:
      heads: = num_attention_heads
      causal: false
      window: = local_attention // 2 + 1 if sliding else none
      bias: = attention_bias
      input_norm: = layer > 0
    ffn: {activation: = gated(hidden_activation), hidden: = intermediate_size, bias: = mlp_bias}
  final_norm: true
  limits: {sequence: = max_position_embeddings}
heads:
  sequence_classification:
    pool: = classifier_pooling
    dense: &dense {activation: = plain(classifier_activation), bias: = classifier_bias, norm: true}
  token_classification: {dense: *dense}
  question_answering: {dense: *dense}
  masked_language_model: {dense: *dense, bias: = decoder_bias, tied: = tie_word_embeddings}
layout:
  prefix: model.
  map:
    embeddings.token: embeddings.tok_embeddings
    layers.{i}.attention.norm: layers.{i}.attn_norm
    layers.{i}.attention.query+key+value: layers.{i}.attn.Wqkv
    layers.{i}.attention.output: layers.{i}.attn.Wo
    layers.{i}.ffn.norm: layers.{i}.mlp_norm
    layers.{i}.ffn.gate+up: layers.{i}.mlp.Wi
    layers.{i}.ffn.down: layers.{i}.mlp.Wo
    head.output: classifier
  heads:
    masked_language_model: {head.output: decoder}
  ignore: [head.dense, head.norm, decoder]
examples:
  - intermediate_size: 40
    num_hidden_layers: 4
    local_attention: 8
    global_attn_every_n_layers: 2
    global_rope_theta: 500
    local_rope_theta: 30
    rope_scaling: {rope_type: linear, factor: 2.0}
    norm_eps: 1e-2
  - intermediate_size: 40
    hidden_activation: silu
    norm_bias: true
    attention_bias: true
    mlp_bias: true
    local_attention: 5
    layer_types: [sliding_attention, sliding_attention, full_attention]
    rope_parameters:
      sliding_attention: {rope_type: default, rope_theta: 40}
      full_attention: {rope_type: linear, factor: 3.0, rope_theta: 900}
    classifier_pooling: mean
    classifier_activation: relu
    classifier_bias: true
    decoder_bias: false
    tie_word_embeddings: false
