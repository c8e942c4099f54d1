# Mistral, with a mixture of experts in every layer.
model_type: mixtral
extends: mistral
config:
  rms_norm_eps: 1e-5
  rope_theta: 1000000
  sliding_window: null
  num_local_experts: 8
  num_experts_per_tok: 2
harmless: [router_aux_loss_coef, router_jitter_noise]
spec:
  block:
    ffn:
      experts: {count: = num_local_experts, top_k: = num_experts_per_tok, renormalize: true}
layout:
  map:
    layers.{i}.ffn.router: ["layers.{i}.block_sparse_moe.gate", "layers.{i}.mlp.gate"]
    layers.{i}.ffn.experts.{e}.gate: layers.{i}.block_sparse_moe.experts.{e}.w1
    layers.{i}.ffn.experts.{e}.up: layers.{i}.block_sparse_moe.experts.{e}.w3
    layers.{i}.ffn.experts.{e}.down: layers.{i}.block_sparse_moe.experts.{e}.w2
    # As transformers 5 holds them in memory.
    layers.{i}.ffn.experts.{e}.gate+up.weight: layers.{i}.mlp.experts.gate_up_proj
    layers.{i}.ffn.experts.{e}.down.weight: layers.{i}.mlp.experts.down_proj
examples:
  - {intermediate_size: 40, num_key_value_heads: 2, sliding_window: 5, num_local_experts: 5, num_experts_per_tok: 3}
