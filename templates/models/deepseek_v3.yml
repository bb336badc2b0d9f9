decoder_block: deepseek
transformers_class: DeepseekV3ForCausalLM
text_half_types: [kimi_k2]
implies: {attention_type: mla, routed_score_func: sigmoid, routed_bias: true}
in_maxtext: {n_group: 1, topk_group: 1}
default: {
  model_type: deepseek_v3, hidden_size: 7168, intermediate_size: 18432, num_hidden_layers: 61, num_attention_heads: 128,
  vocab_size: 129280, max_position_embeddings: 163840, rms_norm_eps: 1.0e-6, q_lora_rank: 1536, kv_lora_rank: 512,
  qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, first_k_dense_replace: 3, n_routed_experts: 256,
  n_shared_experts: 1, num_experts_per_tok: 8, moe_intermediate_size: 2048, routed_scaling_factor: 2.5, n_group: 8,
  topk_group: 4, norm_topk_prob: true, rope_theta: 10000.0, tie_word_embeddings: false,
  rope_scaling: {rope_type: yarn, factor: 40.0, mscale: 1.0, mscale_all_dim: 1.0, original_max_position_embeddings: 4096},
}
presets:
  deepseek3-671b: {}
  deepseek3.1-671b: {}
  deepseek3-tiny: {
    hidden_size: 64, intermediate_size: 64, num_attention_heads: 4, q_lora_rank: 32, kv_lora_rank: 16,
    n_routed_experts: 16, moe_intermediate_size: 64, n_group: 1, topk_group: 1,
  }
  kimi-k2-1t: {
    num_attention_heads: 64, vocab_size: 163840, max_position_embeddings: 131072, first_k_dense_replace: 1,
    n_routed_experts: 384, routed_scaling_factor: 2.827, n_group: 1, topk_group: 1, rope_theta: 50000.0,
    rope_scaling: {
      rope_type: yarn, factor: 32.0, beta_fast: 1.0, beta_slow: 1.0, mscale: 1.0, mscale_all_dim: 1.0,
      original_max_position_embeddings: 4096,
    },
  }
tiny:
  deepseek_v3: {num_key_value_heads: 4, attention_bias: true}
