decoder_block: qwen3_5
transformers_class: Qwen3_5MoeForCausalLM
implies: {shared_experts: 1, norm_topk_prob: true, dropout_type: mlp}
default: {
  model_type: qwen3_5_moe_text, hidden_size: 2048, num_hidden_layers: 40, num_attention_heads: 16,
  num_key_value_heads: 2, head_dim: 256, vocab_size: 248320, max_position_embeddings: 262144, rms_norm_eps: 1.0e-6,
  rope_theta: 10000000.0, partial_rotary_factor: 0.25, full_attention_interval: 4, linear_conv_kernel_dim: 4,
  linear_num_key_heads: 16, linear_num_value_heads: 32, linear_key_head_dim: 128, linear_value_head_dim: 128,
  num_experts: 256, num_experts_per_tok: 8, moe_intermediate_size: 512, shared_expert_intermediate_size: 512,
  tie_word_embeddings: false,
}
presets:
  qwen3.5-35b-a3b: {}
  qwen3.5-397b-a17b: {
    hidden_size: 4096, num_hidden_layers: 60, num_attention_heads: 32, linear_num_value_heads: 64, num_experts: 512,
    num_experts_per_tok: 10, moe_intermediate_size: 1024, shared_expert_intermediate_size: 1024,
  }
tiny:
  qwen3_5_moe: {
    num_hidden_layers: 4, full_attention_interval: 2, rms_norm_eps: 1.0e-3,
    rope_parameters: {rope_type: default, partial_rotary_factor: 0.5, mrope_section: [2, 1, 1]},
  }
