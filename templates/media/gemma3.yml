default: {
  model_type: gemma3, architectures: [Gemma3ForConditionalGeneration], mm_tokens_per_image: 256,
  boi_token_index: 255999, eoi_token_index: 256000, image_token_index: 262144,
  vision_config: {
    model_type: siglip_vision_model, hidden_size: 1152, intermediate_size: 4304, num_hidden_layers: 27,
    num_attention_heads: 16, image_size: 896, patch_size: 14, vision_use_head: false,
  },
  processor: {
    processor_class: Gemma3Processor, image_seq_length: 256,
    image_processor: {image_processor_type: Gemma3ImageProcessor, size: {height: 896, width: 896}},
  },
}
presets:
  gemma3-4b: {text: gemma3-4b}
  gemma3-12b: {text: gemma3-12b}
  gemma3-27b: {text: gemma3-27b}
