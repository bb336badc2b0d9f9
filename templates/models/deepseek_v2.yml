decoder_block: deepseek2
other_blocks: [deepseek]
transformers_class: DeepseekV2ForCausalLM
implies: {attention_type: mla, routed_score_func: softmax}
in_maxtext: {topk_method: greedy}
default: {
  model_type: deepseek_v2, hidden_size: 2048, intermediate_size: 10944, num_hidden_layers: 27, num_attention_heads: 16,
  vocab_size: 102400, max_position_embeddings: 163840, rms_norm_eps: 1.0e-6, q_lora_rank: null, kv_lora_rank: 512,
  qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, first_k_dense_replace: 1, n_routed_experts: 64,
  n_shared_experts: 2, num_experts_per_tok: 6, moe_intermediate_size: 1408, routed_scaling_factor: 1.0,
  rope_theta: 10000.0, tie_word_embeddings: false,
  rope_scaling: {
    rope_type: yarn, factor: 40.0, mscale: 0.707, mscale_all_dim: 0.707, original_max_position_embeddings: 4096,
  },
}
presets:
  deepseek2-16b: {}
  deepseek2-236b: {
    hidden_size: 5120, intermediate_size: 12288, num_hidden_layers: 60, num_attention_heads: 128, q_lora_rank: 1536,
    n_routed_experts: 160, moe_intermediate_size: 1536, routed_scaling_factor: 16.0,
    topk_method: group_limited_greedy, n_group: 8, topk_group: 3,
  }
tiny:
  deepseek_v2: {
    q_lora_rank: null, routed_scaling_factor: 2.5, topk_method: group_limited_greedy, n_group: 4, topk_group: 1,
    max_position_embeddings: 256,
    rope_scaling: {rope_type: yarn, factor: 4.0, mscale: 1.0, mscale_all_dim: 0.7, original_max_position_embeddings: 64},
  }
