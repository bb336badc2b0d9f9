decoder_block: gpt3
transformers_class: GPT2LMHeadModel
sizes_suffice: true
implies: {mlp_activations: [gelu], attention_bias: true, mlp_bias: true, fused_qkv: true}
default:
  model_type: gpt2
  n_embd: 2048
  n_inner: null  # Four times the width.
  n_layer: 16
  n_head: 16
  n_positions: 2048
  vocab_size: 50257
  layer_norm_epsilon: 1.0e-5
  activation_function: gelu_new
  tie_word_embeddings: true
presets:
  gpt2: {n_embd: 768, n_layer: 12, n_head: 12, n_positions: 1024}
  gpt2-medium: {n_embd: 1024, n_layer: 24, n_head: 16, n_positions: 1024}
  gpt2-large: {n_embd: 1280, n_layer: 36, n_head: 20, n_positions: 1024}
  gpt2-xl: {n_embd: 1600, n_layer: 48, n_head: 25, n_positions: 1024}
  gpt3-52k: {n_embd: 16, n_layer: 1, n_head: 2, vocab_size: 1024}
  gpt3-6b: {n_embd: 3072, n_layer: 48, n_head: 12, n_positions: 16384, vocab_size: 32768}
  gpt3-22b: {n_embd: 6144, n_layer: 48, n_head: 24, n_positions: 16384, vocab_size: 32768}
  gpt3-175b: {n_embd: 12288, n_layer: 96, n_head: 96, n_positions: 16384, vocab_size: 50304}
tiny:
  gpt2: {}
  gpt2-untied: {n_inner: 40, tie_word_embeddings: false, scale_attn_by_inverse_layer_idx: true}
