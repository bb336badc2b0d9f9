default: {
  model_type: qwen3_vl, architectures: [Qwen3VLForConditionalGeneration],
  vision_start_token_id: 151652, vision_end_token_id: 151653, image_token_id: 151655, video_token_id: 151656,
  text_config: {
    model_type: qwen3_vl_text, max_position_embeddings: 262144, rope_theta: 5000000.0,
    rope_scaling: {rope_type: default, mrope_interleaved: true, mrope_section: [24, 20, 20]},
  },
  vision_config: {
    depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16, patch_size: 16, temporal_patch_size: 2,
    spatial_merge_size: 2, num_position_embeddings: 2304, deepstack_visual_indexes: [8, 16, 24], out_hidden_size: 4096,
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
  qwen3-vl-2b:
    text: qwen3-1.7b
    vision_config:
      <<: &small {depth: 24, hidden_size: 1024, intermediate_size: 4096, deepstack_visual_indexes: [5, 11, 17]}
      out_hidden_size: 2048
  qwen3-vl-4b: {text: qwen3-4b, vision_config: {<<: *small, out_hidden_size: 2560}}
  qwen3-vl-8b: {text: qwen3-8b}
  qwen3-vl-32b: {text: qwen3-32b, vision_config: {out_hidden_size: 5120}}
  qwen3-vl-30b-a3b:
    <<: &sparse
      model_type: qwen3_vl_moe
      architectures: [Qwen3VLMoeForConditionalGeneration]
      text_config: {model_type: qwen3_vl_moe_text}
    text: qwen3-30b-a3b
    vision_config: {out_hidden_size: 2048}
  qwen3-vl-235b-a22b: {<<: *sparse, text: qwen3-235b-a22b}
