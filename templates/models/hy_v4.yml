decoder_block: hy4
transformers_class: HYV4ForCausalLM
implies: {
  attention_type: mla, attention_sink: true, routed_score_func: sigmoid, routed_bias: true, use_indexer: true,
  dropout_type: mlp,
}
default: {
  model_type: hy_v4, hidden_size: 6144, intermediate_size: 18432, num_hidden_layers: 78, num_attention_heads: 64,
  vocab_size: 120832, max_position_embeddings: 1048576, rms_norm_eps: 1.0e-5, q_lora_rank: 2048, kv_lora_rank: 512,
  qk_nope_head_dim: 192, qk_rope_head_dim: 64, v_head_dim: 256, n_routed_experts: 256, n_shared_experts: 1,
  num_experts_per_tok: 8, moe_intermediate_size: 2048, routed_scaling_factor: 2.827, swiglu_limit: 10.0, hc_mult: 4,
  index_n_heads: 32, index_head_dim: 128, index_topk: 2048, rope_theta: 10000000.0, tie_word_embeddings: false,
}
presets:
  hy4-preview: {}
tiny:
  hy_v4: {
    num_hidden_layers: 6, indexer_types: [full, full, shared, full, shared, shared], swiglu_limit: 1.5,
    hc_magnitude: 1.5, n_group: 2, topk_group: 1,
  }
