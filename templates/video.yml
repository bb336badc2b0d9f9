# Text-to-video pipelines: diffusers' config of the transformer, with those of the other parts under their names.
default: {
  model_type: wan, _class_name: WanTransformer3DModel, num_layers: 30, num_attention_heads: 12, attention_head_dim: 128,
  ffn_dim: 8960, in_channels: 16, out_channels: 16, patch_size: [1, 2, 2], text_dim: 4096, freq_dim: 256, eps: 1.0e-6,
  cross_attn_norm: true, qk_norm: rms_norm_across_heads,
  vae: {
    base_dim: 96, z_dim: 16, dim_mult: [1, 2, 4, 4], num_res_blocks: 2, temperal_downsample: [false, true, true],
    latents_mean: [-0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
                   0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921],
    latents_std: [2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
                  3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916],
  },
  text_encoder: {
    model_type: umt5, vocab_size: 256384, d_model: 4096, d_ff: 10240, d_kv: 64, num_heads: 64, num_layers: 24,
    feed_forward_proj: gated-gelu,
  },
  scheduler: {
    _class_name: UniPCMultistepScheduler, prediction_type: flow_prediction, use_flow_sigmas: true, flow_shift: 3.0,
  },
}
presets:
  wan2.1-t2v-1.3b: {}
  wan2.1-t2v-14b: {num_layers: 40, num_attention_heads: 40, ffn_dim: 13824}
tiny: {
  num_layers: 2, num_attention_heads: 2, attention_head_dim: 16, ffn_dim: 48, in_channels: 4, out_channels: 4,
  text_dim: 24, freq_dim: 20,
  vae: {
    base_dim: 6, z_dim: 4, dim_mult: [1, 2, 2, 2], num_res_blocks: 1, temperal_downsample: [false, true, true],
    latents_mean: [-0.2, 0.1, 0.0, 0.3], latents_std: [0.5, 0.7, 1.2, 0.9],
  },
  text_encoder: {
    model_type: umt5, vocab_size: 64, d_model: 24, d_ff: 40, d_kv: 8, num_heads: 2, num_layers: 2,
    feed_forward_proj: gated-gelu,
  },
}
