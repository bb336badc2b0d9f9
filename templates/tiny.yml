# The sizes of the conformance suite's models. A family takes those that its default shape has.
# With this many index heads, no two scores are both zero, which would leave the choice between them open.
# A tiny model with Gated DeltaNet sets rms_norm_eps to 1e-3. Some outputs of its small random heads are nearly zero, and
# with 1e-6 their norm magnifies float32's rounding of the gradients, transformers' too, to over 1e-4.
sizes: {
  vocab_size: 96, hidden_size: 32, intermediate_size: 48, num_hidden_layers: 3, num_attention_heads: 4,
  num_key_value_heads: 2, head_dim: 16, n_embd: 32, n_layer: 3, n_head: 4, n_positions: 1024,
  num_experts: 8, num_local_experts: 4, n_routed_experts: 8, num_experts_per_tok: 2, n_group: 2, topk_group: 1,
  moe_intermediate_size: 16, shared_expert_intermediate_size: 24, first_k_dense_replace: 1,
  q_lora_rank: 24, kv_lora_rank: 16, qk_nope_head_dim: 8, qk_rope_head_dim: 8, v_head_dim: 12,
  hc_mult: 4, hc_count: 4, index_n_heads: 24, index_head_dim: 16, index_topk: 8,
  linear_num_key_heads: 2, linear_num_value_heads: 4, linear_key_head_dim: 8, linear_value_head_dim: 12,
  linear_conv_kernel_dim: 4,
}
