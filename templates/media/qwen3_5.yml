default: {
  model_type: qwen3_5_moe, architectures: [Qwen3_5MoeForConditionalGeneration],
  vision_start_token_id: 248053, vision_end_token_id: 248054, image_token_id: 248056, video_token_id: 248057,
  vision_config: {
    depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16, patch_size: 16, temporal_patch_size: 2,
    spatial_merge_size: 2, num_position_embeddings: 2304,
  },
  processor: {
    processor_class: Qwen3VLProcessor,
    image_processor: {
      image_processor_type: Qwen2VLImageProcessor, patch_size: 16, image_mean: [0.5, 0.5, 0.5],
      image_std: [0.5, 0.5, 0.5], size: {shortest_edge: 65536, longest_edge: 16777216},
    },
    video_processor: {video_processor_type: Qwen3VLVideoProcessor, size: {shortest_edge: 4096, longest_edge: 25165824}},
  },
}
presets:
  qwen3.5-35b-a3b: {text: qwen3.5-35b-a3b, vision_config: {out_hidden_size: 2048}}
  qwen3.5-397b-a17b: {text: qwen3.5-397b-a17b, vision_config: {out_hidden_size: 4096}}
  qwen3.8-27b:
    model_type: qwen3_5
    architectures: [Qwen3_5ForConditionalGeneration]
    text: qwen3.8-27b
    vision_config: {out_hidden_size: 5120}
