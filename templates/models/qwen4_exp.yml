decoder_block: qwen4_exp
transformers_class: Qwen4ExpForCausalLM
implies: {shared_experts: 1, dropout_type: mlp}
default: {
  model_type: qwen4_exp_text, hidden_size: 2560, num_hidden_layers: 48, num_attention_heads: 24, num_key_value_heads: 2,
  head_dim: 256, vocab_size: 248320, max_position_embeddings: 262144, rms_norm_eps: 1.0e-6, rope_theta: 10000000.0,
  partial_rotary_factor: 0.25, full_attention_interval: 4, linear_conv_kernel_dim: 4, linear_num_key_heads: 16,
  linear_num_value_heads: 48, linear_key_head_dim: 128, linear_value_head_dim: 128, output_gate_type: sigmoid,
  num_experts: 512, num_experts_per_tok: 10, moe_intermediate_size: 640, shared_expert_intermediate_size: 640,
  norm_topk_prob: true, hc_count: 4, hc_lowrank: 320, indexer_n_heads: 4, indexer_kv_heads: 1, indexer_head_dim: 128,
  indexer_compress_ratio: 4, indexer_budget: 2048, ple_layer_ids: [2], ngram_vocab_size_base: 20000000,
  split_ngram_parts: 128, eos_token_id: 248044, tie_word_embeddings: false,
}
presets:
  qwen3.8-flash-next: {}
tiny:
  qwen4_exp: {
    num_hidden_layers: 4, full_attention_interval: 4, output_gate_type: sigmoid, hc_lowrank: 8, indexer_n_heads: 24,
    indexer_kv_heads: 1, indexer_head_dim: 16, indexer_compress_ratio: 4, indexer_budget: 16, ple_layer_ids: [3],
    heads_per_ngram: 2, ngram_vocab_size_base: 61, make_ngram_vocab_size_divisible_by: 8, split_ngram_parts: 2, rms_norm_eps: 1.0e-3,
    rope_parameters: {rope_type: default, partial_rotary_factor: 0.5, mrope_section: [2, 1, 1]},
  }
