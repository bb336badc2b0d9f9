default: {
  model_type: gemma4, architectures: [Gemma4ForConditionalGeneration], vision_config: {use_clipped_linears: true},
  processor: {
    processor_class: Gemma4Processor, image_processor: {image_processor_type: Gemma4ImageProcessor},
    video_processor: {video_processor_type: Gemma4VideoProcessor},
    feature_extractor: {feature_extractor_type: Gemma4AudioFeatureExtractor},
  },
}
presets:
  gemma4-e2b: {text: gemma4-e2b}
  gemma4-e4b: {text: gemma4-e4b}
  gemma4-26b: &large
    text: gemma4-26b
    text_config: {use_bidirectional_attention: vision}
    vision_config: {
      hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27, num_attention_heads: 16,
      num_key_value_heads: 16, head_dim: 72, use_clipped_linears: false, standardize: true,
    }
  gemma4-31b: {<<: *large, text: gemma4-31b}
