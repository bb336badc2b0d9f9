decoder_block: gpt_oss
transformers_class: GptOssForCausalLM
implies: {mlp_activations: [sigmoid, linear], attention_bias: true, attention_sink: true, mlp_bias: true, routed_bias: true}
spellings: {base_moe_mlp_dim: [intermediate_size]}
default: {
  model_type: gpt_oss, hidden_size: 2880, intermediate_size: 2880, num_hidden_layers: 24, num_attention_heads: 64,
  num_key_value_heads: 8, head_dim: 64, vocab_size: 201088, max_position_embeddings: 131072, rms_norm_eps: 1.0e-5,
  rope_theta: 150000.0, num_local_experts: 32, num_experts_per_tok: 4, sliding_window: 128, swiglu_limit: 7.0,
  rope_scaling: {rope_type: yarn, factor: 32.0, truncate: false, original_max_position_embeddings: 4096},
  tie_word_embeddings: false,
}
presets:
  gpt-oss-20b: {}
  gpt-oss-120b: {num_hidden_layers: 36, num_local_experts: 128}
tiny:
  gpt_oss: {num_hidden_layers: 5, sliding_window: 5, swiglu_limit: 1.5}
