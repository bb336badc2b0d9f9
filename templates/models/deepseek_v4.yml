decoder_block: deepseek4
transformers_class: DeepseekV4ForCausalLM
implies: {
  attention_type: compressed, routed_score_func: sqrtsoftplus, routed_bias: true, use_indexer: true,
  muon_newton_schulz: hybrid,
}
in_maxtext: {rope_scaling: null}
options: [enable_mhc_lite]
default: {
  model_type: deepseek_v4, hidden_size: 4096, num_hidden_layers: 43, num_attention_heads: 64, num_key_value_heads: 1,
  head_dim: 512, qk_rope_head_dim: 64, q_lora_rank: 1024, o_groups: 8, o_lora_rank: 1024, sliding_window: 128,
  vocab_size: 129280, max_position_embeddings: 1048576, rms_norm_eps: 1.0e-6, hc_mult: 4, hc_sinkhorn_iters: 20,
  index_n_heads: 64, index_head_dim: 128, index_topk: 512, num_hash_layers: 3, n_routed_experts: 256,
  num_experts_per_tok: 6, moe_intermediate_size: 2048, routed_scaling_factor: 1.5, swiglu_limit: 10.0,
  rope_theta: 10000.0, compress_rope_theta: 160000.0, tie_word_embeddings: false,
  rope_scaling: {rope_type: yarn, factor: 16.0, original_max_position_embeddings: 65536},
  compress_ratios: [
    0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
    128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4,
  ],
}
presets:
  deepseek4-284b: {}
  deepseek4-1600b: {  # V4-Pro
    hidden_size: 7168, num_hidden_layers: 61, num_attention_heads: 128, q_lora_rank: 1536, o_groups: 16,
    index_topk: 1024, n_routed_experts: 384, moe_intermediate_size: 3072, routed_scaling_factor: 2.5,
    compress_ratios: [
      128, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
      4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
      4, 128, 4, 128, 4,
    ],
  }
tiny:
  deepseek_v4: {
    num_hidden_layers: 4, num_key_value_heads: 1, compress_ratios: [0, 4, 4, 128], compress_rate_hca: 12, o_groups: 2,
    o_lora_rank: 8, index_topk: 4, num_hash_layers: 1, sliding_window: 5, swiglu_limit: 1.5,
    max_position_embeddings: 256, rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 64},
  }
