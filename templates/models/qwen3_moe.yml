decoder_block: qwen3_moe
transformers_class: Qwen3MoeForCausalLM
sizes_suffice: true
text_half_types: [qwen3_vl_moe_text, qwen3_omni_moe_text]
text_half_keys: {qwen3_vl_moe_text: {norm_topk_prob: true, tie_word_embeddings: false}}  # The outer config ties.
implies: {use_qk_norm: true, dropout_type: mlp}
default: {
  model_type: qwen3_moe, hidden_size: 2048, intermediate_size: 6144, num_hidden_layers: 48, num_attention_heads: 32,
  num_key_value_heads: 4, head_dim: 128, vocab_size: 151936, max_position_embeddings: 262144, rms_norm_eps: 1.0e-6,
  rope_theta: 10000000.0, num_experts: 128, num_experts_per_tok: 8, moe_intermediate_size: 768, norm_topk_prob: true,
  tie_word_embeddings: false,
}
presets:
  qwen3-30b-a3b: {}
  qwen3-30b-a3b-base: {max_position_embeddings: 32768, rope_theta: 1000000.0}
  qwen3-235b-a22b: {
    hidden_size: 4096, intermediate_size: 12288, num_hidden_layers: 94, num_attention_heads: 64,
    moe_intermediate_size: 1536, rope_theta: 5000000.0,
  }
  qwen3-480b-a35b: {
    hidden_size: 6144, intermediate_size: 8192, num_hidden_layers: 62, num_attention_heads: 96, num_key_value_heads: 8,
    num_experts: 160, moe_intermediate_size: 2560,
  }
tiny:
  qwen3_moe: {mlp_only_layers: [0], norm_topk_prob: false}
