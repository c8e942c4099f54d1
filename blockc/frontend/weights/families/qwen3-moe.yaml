# Qwen3, with a mixture of experts in some or all layers.
model_type: qwen3_moe
extends: qwen3
config:
  hidden_size: 2048
  num_hidden_layers: 24
  num_key_value_heads: 4
  head_dim: null
  intermediate_size: 6144
  moe_intermediate_size: 768
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: false
  decoder_sparse_step: 1
  mlp_only_layers: null
aliases: {num_local_experts: num_experts}
harmless: [router_aux_loss_coef]
let:
  sliding: = use_sliding_window
  is_sparse: = num_experts > 0 and (layer + 1) % decoder_sparse_step == 0 and layer not in (mlp_only_layers or [])
  experts: {count: = num_experts, top_k: = num_experts_per_tok, renormalize: = norm_topk_prob}
spec:
  block:
    ffn:
      hidden: = moe_intermediate_size if is_sparse else intermediate_size
      experts: = experts if is_sparse else none
layout:
  map:
    layers.{i}.ffn.router: layers.{i}.mlp.gate
    layers.{i}.ffn.experts.{e}.gate: layers.{i}.mlp.experts.{e}.gate_proj
    layers.{i}.ffn.experts.{e}.up: layers.{i}.mlp.experts.{e}.up_proj
    layers.{i}.ffn.experts.{e}.down: layers.{i}.mlp.experts.{e}.down_proj
    # As transformers 5 holds them in memory.
    layers.{i}.ffn.experts.{e}.gate+up.weight: layers.{i}.mlp.experts.gate_up_proj
    layers.{i}.ffn.experts.{e}.down.weight: layers.{i}.mlp.experts.down_proj
examples:
  - intermediate_size: 40
    moe_intermediate_size: 24
    num_key_value_heads: 2
    num_experts: 5
    num_experts_per_tok: 2
    norm_topk_prob: true
    mlp_only_layers: [0]
    use_sliding_window: true
    sliding_window: 5
  - {intermediate_size: 40, moe_intermediate_size: 24, num_experts: 4, num_experts_per_tok: 3, decoder_sparse_step: 2}
