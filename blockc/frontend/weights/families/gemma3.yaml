# Gemma 3 and EmbeddingGemma. Of a checkpoint that also reads images, only the language model is taken.
model_type: gemma3_text
extends: gemma2
found_in:
  gemma3: {config: text_config, inherits: [eos_token_id, tie_word_embeddings], prefix: language_model.}
config:
  vocab_size: 262208
  max_position_embeddings: 131072
  rope_theta: 1000000
  rope_local_base_freq: 10000
  sliding_window_pattern: 6
  attn_logit_softcapping: null
  final_logit_softcapping: null
  use_bidirectional_attention: false
let:
  sliding: = is_sliding(layer_types, layer, (layer + 1) % sliding_window_pattern)
  own_rope: = (rope_parameters or {}).get("sliding_attention" if sliding else "full_attention")
  scaling: = {} if sliding else rope_scaling or {}
  theta: = rope_local_base_freq if sliding else rope_theta
  window: = sliding_window // 2 + 1 if use_bidirectional_attention else sliding_window
spec:
  positions: = rotary(dict(own_rope or {}, **scaling), theta, max_position_embeddings)
  block:
    attention:
      causal: = not use_bidirectional_attention
      window: = window if sliding else none
      softcap: = unmodelled("for this family, `attn_logit_softcapping`") if attn_logit_softcapping else none
      qk_norm: true
heads:
  token_classification: null
layout:
  prefix: [language_model., model.language_model.]
  map:
    layers.{i}.attention.query_norm: {name: "layers.{i}.self_attn.q_norm", plus: 1}
    layers.{i}.attention.key_norm: {name: "layers.{i}.self_attn.k_norm", plus: 1}
  ignore: [vision_tower, multi_modal_projector]
examples:
  - intermediate_size: 40
    num_key_value_heads: 2
    head_dim: 16
    query_pre_attn_scalar: 5
    sliding_window: 5
    sliding_window_pattern: 2
    rope_theta: 500
    rope_local_base_freq: 30
    rope_scaling: {rope_type: linear, factor: 8.0}
    final_logit_softcapping: 3.0
