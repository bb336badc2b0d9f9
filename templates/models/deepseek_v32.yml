decoder_block: deepseek3.2
other_blocks: [deepseek]
transformers_class: DeepseekV32ForCausalLM
implies: {attention_type: mla, routed_score_func: sigmoid, routed_bias: true, use_indexer: true}
in_maxtext: {n_group: 1, topk_group: 1}
default: {
  model_type: deepseek_v32, hidden_size: 7168, intermediate_size: 18432, num_hidden_layers: 61,
  num_attention_heads: 128, vocab_size: 129280, max_position_embeddings: 163840, rms_norm_eps: 1.0e-6,
  q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128,
  first_k_dense_replace: 3, n_routed_experts: 256, n_shared_experts: 1, num_experts_per_tok: 8,
  moe_intermediate_size: 2048, routed_scaling_factor: 2.5, n_group: 8, topk_group: 4, norm_topk_prob: true,
  index_n_heads: 64, index_head_dim: 128, index_topk: 2048, rope_theta: 10000.0, tie_word_embeddings: false,
  rope_scaling: {rope_type: yarn, factor: 40.0, mscale: 1.0, mscale_all_dim: 1.0, original_max_position_embeddings: 4096},
}
presets:
  deepseek3.2-671b: {}
tiny:
  deepseek_v32: {num_key_value_heads: 4}
