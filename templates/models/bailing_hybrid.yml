decoder_block: ling3
transformers_class: BailingHybridForCausalLM
implies: {attention_type: mla, routed_score_func: sigmoid, routed_bias: true, dropout_type: mlp}
default: {
  model_type: bailing_hybrid, hidden_size: 2560, intermediate_size: 6144, num_hidden_layers: 42,
  num_attention_heads: 32, num_key_value_heads: 32, head_dim: 128, vocab_size: 157184, max_position_embeddings: 262144,
  rms_norm_eps: 1.0e-6, rope_theta: 6000000.0, layer_group_size: 6, q_lora_rank: null, kv_lora_rank: 512,
  qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, first_k_dense_replace: 2, num_experts: 512,
  num_shared_experts: 1, num_experts_per_tok: 8, moe_intermediate_size: 768, routed_scaling_factor: 2.5, n_group: 8,
  topk_group: 4, tie_word_embeddings: false,
}
presets:
  ling3-flash: {}
tiny:
  bailing_hybrid: {
    num_hidden_layers: 4, num_key_value_heads: 4, head_dim: 8, layer_group_size: 3, first_k_dense_replace: 2,
    expert_swiglu_limit_list: [0, 0, 1, 0], share_expert_swiglu_limit_list: [0, 0, 0, 1],
  }
