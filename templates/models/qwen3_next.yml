decoder_block: qwen3_next
transformers_class: Qwen3NextForCausalLM
options: [hc_mult, hc_sinkhorn_iters, enable_mhc_lite]
implies: {shared_experts: 1, dropout_type: mlp}
default: {
  model_type: qwen3_next, hidden_size: 2048, intermediate_size: 5120, num_hidden_layers: 48, num_attention_heads: 16,
  num_key_value_heads: 2, head_dim: 256, vocab_size: 151936, max_position_embeddings: 262144, rms_norm_eps: 1.0e-6,
  rope_theta: 10000000.0, partial_rotary_factor: 0.25, full_attention_interval: 4, linear_conv_kernel_dim: 4,
  linear_num_key_heads: 16, linear_num_value_heads: 32, linear_key_head_dim: 128, linear_value_head_dim: 128,
  num_experts: 512, num_experts_per_tok: 10, moe_intermediate_size: 512, shared_expert_intermediate_size: 512,
  norm_topk_prob: true, tie_word_embeddings: false,
}
presets:
  qwen3-next-80b-a3b: {}
tiny:
  qwen3_next: {full_attention_interval: 3, num_hidden_layers: 4, mlp_only_layers: [3], rms_norm_eps: 1.0e-3}
