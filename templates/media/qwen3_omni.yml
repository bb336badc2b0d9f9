default: {
  model_type: qwen3_omni_moe_thinker, architectures: [Qwen3OmniMoeThinkerForConditionalGeneration],
  vision_start_token_id: 151652, vision_end_token_id: 151653, image_token_id: 151655, video_token_id: 151656,
  audio_start_token_id: 151669, audio_end_token_id: 151670, audio_token_id: 151675, position_id_per_seconds: 13,
  text_config: {
    model_type: qwen3_omni_moe_text, vocab_size: 152064, max_position_embeddings: 65536, rope_theta: 1000000.0,
    rope_scaling: {rope_type: default, mrope_interleaved: true, mrope_section: [24, 20, 20]},
  },
  vision_config: {out_hidden_size: 2048},
  audio_config: {output_dim: 2048},
  processor: {
    processor_class: Qwen3OmniMoeProcessor,
    image_processor: {
      <<: &pixels {patch_size: 16, image_mean: [0.5, 0.5, 0.5], image_std: [0.5, 0.5, 0.5]},
      image_processor_type: Qwen2VLImageProcessor, size: {shortest_edge: 3136, longest_edge: 12845056},
    },
    video_processor: {<<: *pixels, video_processor_type: Qwen2VLVideoProcessor},
    feature_extractor: {feature_extractor_type: WhisperFeatureExtractor, feature_size: 128},
  },
}
presets:
  qwen3-omni-30b-a3b: {text: qwen3-30b-a3b}
