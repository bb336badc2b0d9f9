decoder_block: glm5_next
transformers_class: Glm5NextForConditionalGeneration
implies: {attention_type: mla, routed_score_func: sigmoid, routed_bias: true, use_indexer: true}
options: [enable_mhc_lite]
default: {
  model_type: glm5_next_text, hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 45,
  num_attention_heads: 64, num_key_value_heads: 64, vocab_size: 154880, max_position_embeddings: 1048576,
  rms_norm_eps: 1.0e-5, q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 256, v_head_dim: 256,
  linear_num_heads: 64, linear_head_dim: 128, n_routed_experts: 288, n_shared_experts: 1, num_experts_per_tok: 8,
  moe_intermediate_size: 2048, routed_scaling_factor: 2.5, swiglu_limit: 10.0, hc_mult: 4, hc_sinkhorn_iters: 20,
  index_n_heads: 32, index_head_dim: 128, index_topk: 2048, index_kpool: 16, tie_word_embeddings: false,
}
presets:
  glm5.3-flash: {}
tiny:
  glm5_next: {
    num_hidden_layers: 4, num_key_value_heads: 4, linear_num_heads: 4, linear_head_dim: 8, index_kpool: 4,
    index_topk: 16, swiglu_limit: 1.5, mlp_layer_types: [dense, dense, sparse, dense],
    layer_types: [linear_attention, linear_attention, indexed_attention, indexed_attention],
    indexer_types: [full, full, full, shared], n_group: 2, topk_group: 1,
  }
