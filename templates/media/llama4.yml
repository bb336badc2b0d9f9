default: {
  model_type: llama4, architectures: [Llama4ForConditionalGeneration], image_token_index: 200092,
  vision_config: {
    hidden_size: 1408, intermediate_size: 5632, num_hidden_layers: 34, num_attention_heads: 16, image_size: 336,
    patch_size: 14, vision_output_dim: 4096, projector_input_dim: 4096, projector_output_dim: 4096,
  },
  processor: {processor_class: Llama4Processor, image_processor: {image_processor_type: Llama4ImageProcessor}},
}
presets:
  llama4-17b-16e: {text: llama4-17b-16e}
  llama4-17b-128e: {text: llama4-17b-128e}
