# What the settings of TRL, Axolotl and LLaMA-Factory mean in maxdeck. `maxdeck config import` and the hints for unknown
# keys read this table. It follows TRL 1.21 with transformers 5.27, Axolotl of July 2026 and LLaMA-Factory of August 2026.
#
# The sections after `tools` use TRL's names where TRL has one, and a tool's `aliases` translate its own names to those.
# In a list of names, * stands for any text.

# Each method's command, and the keys that select it.
jobs:
  pretrain: {command: train, settings: {}}
  sft: {command: sft, settings: {use_sft: true}}
  dpo: {command: dpo, settings: {use_dpo: true}}
  ipo: {command: dpo, settings: {use_dpo: true, dpo_algo: ipo}}
  orpo: {command: dpo, settings: {use_dpo: true, dpo_algo: orpo}}
  simpo: {command: dpo, settings: {use_dpo: true, dpo_algo: simpo}}
  kto: {command: kto, settings: {use_kto: true}}
  reward: {command: reward, settings: {use_reward: true}}
  grpo: {command: rl, settings: {use_rl: true}}
  rloo: {command: rl, settings: {use_rl: true, loss_algo: rloo}}
  distillation: {command: distill --on-policy, settings: {use_rl: true, num_generations: 1}}

# All three tools train with transformers' Trainer, which decays every weight except norms and biases.
trainer_settings:
  lr_schedule_convention: transformers
  learning_rate_final_fraction: 0.0
  weight_decay_roles: [matrix, embedding, router, convolution, adapter, score]
trainer_defaults:
  learning_rate: 5.0e-5
  lr_scheduler_type: linear
  num_train_epochs: 3
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 1
  adam_beta2: 0.999
  weight_decay: 0.0
  seed: 42
  packing: false
job_defaults:
  dpo: {beta: 0.1, disable_dropout: true}
  ipo: {beta: 0.1, disable_dropout: true}
  orpo: {beta: 0.1, disable_dropout: true}
  simpo: {beta: 0.1, disable_dropout: true}
  kto: {beta: 0.1, disable_dropout: true}
  grpo: {loss_type: dapo, num_generations: 8, max_completion_length: 512}
  rloo: {beta: 0.05, num_generations: 2, max_completion_length: 512}
  distillation: {beta: 1.0, max_completion_length: 512}

# A file belongs to the first tool of whose `marks` it has one.
tools:
  axolotl:
    title: Axolotl
    marks: [base_model]
    aliases:
      base_model: model_name_or_path
      revision_of_model: model_revision
      tokenizer_config: tokenizer_name_or_path
      sequence_len: max_length
      max_prompt_len: max_prompt_length
      sample_packing: packing
      micro_batch_size: per_device_train_batch_size
      eval_batch_size: per_device_eval_batch_size
      num_epochs: num_train_epochs
      optimizer: optim
      lr_scheduler: lr_scheduler_type
      cosine_min_lr_ratio: lr_scheduler_kwargs.min_lr_rate
      val_set_size: test_split_size
      evaluation_strategy: eval_strategy
      train_on_inputs: train_on_prompt
      tokens: add_tokens
      bfloat16: bf16
      float16: fp16
      lora_model_dir: adapter_name_or_path
      peft_use_dora: use_dora
      peft_use_rslora: use_rslora
      bnb_config_kwargs.bnb_4bit_quant_type: bnb_4bit_quant_type
      bnb_config_kwargs.bnb_4bit_use_double_quant: use_bnb_nested_quant
      rl_beta: beta
      orpo_alpha: beta
      dpo_loss_type: loss_type
      dpo_loss_weights: loss_weights
      dpo_use_weighting: use_weighting
      dpo_label_smoothing: label_smoothing
      kto_desirable_weight: desirable_weight
      kto_undesirable_weight: undesirable_weight
      sequence_parallel_degree: context_parallel_size
      wandb_name: run_name
    defaults:
      per_device_train_batch_size: 1
      num_train_epochs: 1
      lr_scheduler_type: cosine
      max_length: 512
      save_total_limit: 4
      train_on_prompt: false
      lora_dropout: 0.0
    job_defaults:
      simpo: {cpo_alpha: 1.0}
      reward: {disable_dropout: true}
  llama-factory:
    title: LLaMA-Factory
    marks: [stage, finetuning_type, template, dataset, dataset_dir, lora_target]
    aliases:
      cutoff_len: max_length
      val_size: test_split_size
      lora_rank: lora_r
      lora_target: lora_target_modules
      additional_target: lora_modules_to_save
      add_special_tokens: add_tokens
      quantization_type: bnb_4bit_quant_type
      double_quantization: use_bnb_nested_quant
      pref_beta: beta
      kto_chosen_weight: desirable_weight
      kto_rejected_weight: undesirable_weight
      moe_aux_loss_coef: router_aux_loss_coef
      early_stopping_steps: early_stopping_patience
      tensor_model_parallel_size: tensor_parallel_size
    defaults:
      finetuning_type: lora
      max_length: 2048
      train_on_prompt: false
      bf16: false
      lora_r: 8
      lora_target_modules: all
      save_steps: 500
    job_defaults:
      pretrain: {packing: true}
  llama-factory-v1:
    title: LLaMA-Factory
    marks: [train_dataset, peft_config, dist_config]
    aliases:
      model: model_name_or_path
      cutoff_len: max_length
      micro_batch_size: per_device_train_batch_size
      custom_chat_template: chat_template_jinja
      peft_config.name: finetuning_type
      peft_config.r: lora_r
      peft_config.lora_alpha: lora_alpha
      peft_config.lora_dropout: lora_dropout
      peft_config.target_modules: lora_target_modules
      peft_config.modules_to_save: lora_modules_to_save
      peft_config.use_rslora: use_rslora
      peft_config.use_dora: use_dora
      peft_config.adapter_name_or_path: adapter_name_or_path
      peft_config.freeze_trainable_layers: freeze_trainable_layers
      peft_config.freeze_trainable_modules: freeze_trainable_modules
      peft_config.freeze_extra_modules: freeze_extra_modules
      quant_config.name: quantization_method
      quant_config.quantization_bit: quantization_bit
      optim_config.name: optim
      pref_beta: beta
      cp_size: context_parallel_size
    # It has a loop of its own, with PyTorch's AdamW as it comes.
    settings:
      weight_decay_roles: [matrix, embedding, router, convolution, adapter, score, norm, bias]
    defaults:
      learning_rate: 1.0e-4
      lr_scheduler_type: constant
      weight_decay: 0.01
      per_device_train_batch_size: 1
      max_length: 2048
      lora_r: 8
      lora_alpha: 16
      lora_dropout: 0.05
      lora_target_modules: all
  trl:
    title: TRL
    marks: [model_name_or_path, dataset_name, datasets]
    aliases:
      max_seq_length: max_length
      torch_dtype: dtype
      evaluation_strategy: eval_strategy
      model_init_kwargs.dtype: dtype
      model_init_kwargs.torch_dtype: dtype
      model_init_kwargs.revision: model_revision
      model_init_kwargs.attn_implementation: attn_implementation
      rpo_alpha: cpo_alpha
    defaults:
      learning_rate: 1.0e-6
      max_length: 1024
      lora_r: 16
      lora_alpha: 32
      lora_dropout: 0.05
      save_steps: 500
    job_defaults:
      sft: {learning_rate: 2.0e-5}
      pretrain: {learning_rate: 2.0e-5}
      reward: {learning_rate: 1.0e-4, disable_dropout: true}
      simpo: {cpo_alpha: 1.0}

# Keys that only one of TRL's scripts takes.
job_marks:
  distillation: [teacher_model_name_or_path]
  rloo: [normalize_advantages, reward_clip_range]
  kto: [desirable_weight, undesirable_weight]
  simpo: [simpo_gamma, cpo_alpha]
  reward: [center_rewards_coefficient]
  grpo: [scale_rewards, importance_sampling_level]
  dpo: [loss_weights, label_smoothing, f_divergence_type, rpo_alpha, pref_loss]
  sft: [packing, packing_strategy, dataset_text_field, assistant_only_loss, completion_only_loss]

# Mappings whose keys are settings of their own.
groups: [trl, model_init_kwargs, lr_scheduler_kwargs, special_tokens, bnb_config_kwargs, peft_config, quant_config,
  optim_config]

# The value carries over to this key, which may depend on the method. null means that the method lacks it.
copied:
  learning_rate: learning_rate
  adam_beta1: adam_b1
  adam_beta2: adam_b2
  adam_epsilon: adam_eps
  weight_decay: adam_weight_decay
  max_grad_norm: gradient_clipping_threshold
  tokenizer_name_or_path: tokenizer_path
  chat_template_path: chat_template_path
  per_device_eval_batch_size: eval_per_device_batch_size
  eval_delay: eval_start_step
  early_stopping_patience: early_stopping_patience
  load_best_model_at_end: load_best_checkpoint
  save_total_limit: max_num_checkpoints_to_keep
  save_first_step: save_checkpoint_on_start
  run_name: wandb_run_name
  use_wandb: enable_wandb
  use_tensorboard: enable_tensorboard
  expert_parallel_size: ici_expert_parallelism
  expert_model_parallel_size: ici_expert_parallelism
  dp_replicate_size: ici_data_parallelism
  packing: {sft: packing, pretrain: packing}
  neat_packing: {sft: packing}
  beta: {dpo: dpo_beta, ipo: dpo_beta, simpo: dpo_beta, orpo: orpo_lambda, kto: kto_beta, grpo: grpo_beta, rloo: grpo_beta}
  dpo_label_smoothing: {dpo: dpo_label_smoothing, simpo: dpo_label_smoothing}
  label_smoothing: {simpo: dpo_label_smoothing, dpo: null}
  simpo_gamma: {simpo: simpo_gamma}
  cpo_alpha: {dpo: dpo_sft_weight, ipo: dpo_sft_weight, simpo: dpo_sft_weight}
  pref_ftx: {dpo: dpo_sft_weight, ipo: dpo_sft_weight, simpo: dpo_sft_weight, orpo: null, kto: null}
  precompute_ref_log_probs: {dpo: precompute_reference, ipo: precompute_reference}
  max_prompt_length: {dpo: max_prompt_length, ipo: max_prompt_length, simpo: max_prompt_length, orpo: max_prompt_length,
    kto: null}
  desirable_weight: {kto: kto_desirable_weight}
  undesirable_weight: {kto: kto_undesirable_weight}
  center_rewards_coefficient: {reward: center_rewards_coefficient}
  num_generations: {grpo: num_generations, rloo: num_generations}
  num_iterations: {grpo: num_iterations, rloo: num_iterations}
  epsilon: {grpo: grpo_epsilon, rloo: grpo_epsilon}
  epsilon_high: {grpo: epsilon_high, rloo: epsilon_high}
  entropy_coef: {grpo: entropy_coef}
  mask_truncated_completions: {grpo: mask_truncated_completions, rloo: mask_truncated_completions}
  reward_weights: {grpo: reward_weights, rloo: reward_weights}
  reward_model_name_or_path: {grpo: reward_model_path, rloo: reward_model_path}
  teacher_model_name_or_path: {distillation: teacher_overrides.load_parameters_path}
  temperature: {grpo: &temperature decode_sampling_temperature, rloo: *temperature, distillation: *temperature}
  top_p: {grpo: &top_p decode_sampling_nucleus_p, rloo: *top_p, distillation: *top_p}
  top_k: {grpo: &top_k decode_sampling_top_k, rloo: *top_k, distillation: *top_k}

# The same, for settings that apply only with an adapter.
copied_for_lora:
  lora_r: lora_rank
  lora_alpha: lora_alpha
  use_rslora: use_rslora
  use_dora: use_dora

# The settings for each value. `not_built` says how the result differs. A value that is not listed is not built, or is
# refused if the key is in `methods`. A key under `METHOD/` is for that method alone. A later key wins.
choices:
  optim:
    adamw*8bit: &low_precision_adam
      opt_type: adamw
      not_built: AdamW's moments are kept in 32 bits, which takes more memory.
    adamw*4bit: *low_precision_adam
    adamw*fp8: *low_precision_adam
    paged_adamw_8bit: *low_precision_adam
    "*adamw_32bit": &adamw {opt_type: adamw}
    adamw_torch*: *adamw
    adamw_apex_fused: *adamw
    adamw_hf: *adamw
    adamw: *adamw
    sgd: {opt_type: sgd}
    adafactor: {opt_type: adafactor, not_built: "This is Optax's Adafactor, whose defaults differ."}
    muon: &muon
      opt_type: muon
      muon_consistent_rms: 0.2
      not_built: maxdeck's Muon has its own scaling, momentum and weight decay. Check the muon_* keys.
  use_muon: {true: *muon, false: {}}
  lr_scheduler_type:
    linear: {lr_schedule_type: linear}
    cosine: {lr_schedule_type: cosine}
    cosine_with_min_lr: {lr_schedule_type: cosine}
    constant: {lr_schedule_type: constant}
    constant_with_warmup: {lr_schedule_type: constant}
    inverse_sqrt: {lr_schedule_type: inverse_sqrt}
    warmup_stable_decay: {lr_schedule_type: wsd, wsd_decay_style: cosine}
    polynomial: {lr_schedule_type: linear, not_built: The rate falls linearly to 0.}
    "*": {lr_schedule_type: cosine, not_built: The schedule is one cosine instead.}
  lr_scheduler_kwargs.decay_type: {linear: {wsd_decay_style: linear}, cosine: {wsd_decay_style: cosine}}
  bf16: {true: {dtype: bfloat16}, false: {dtype: float32}, auto: {dtype: auto}}
  fp16:
    true: {dtype: bfloat16, not_built: The job computes in bfloat16 instead of float16.}
    false: {}
  float32: {true: {dtype: float32}, false: {}}
  pure_bf16: {true: {dtype: bfloat16, weight_dtype: bfloat16}, false: {}}
  dtype:
    bfloat16: {dtype: bfloat16, weight_dtype: bfloat16}
    float32: {weight_dtype: auto}
    auto: {weight_dtype: auto}
  fp8: {true: {quantization: fp8}, false: {}}
  packing_strategy: {bfd: {grain_packing_type: best_fit}}
  train_sampling_strategy: {random: {enable_data_shuffling: true}, sequential: {enable_data_shuffling: false}}
  # TRL's KTO trainer shuffles the rows itself before it samples them in order.
  kto/train_sampling_strategy: {random: {enable_data_shuffling: true}, sequential: {enable_data_shuffling: true}}
  disable_shuffling: {true: {enable_data_shuffling: false}, false: {}}
  curriculum_sampling: {true: {enable_data_shuffling: false}, false: {}}
  grpo/shuffle_dataset: &shuffle {true: {enable_data_shuffling: true}, false: {enable_data_shuffling: false}}
  rloo/shuffle_dataset: *shuffle
  distillation/shuffle_dataset: *shuffle
  shuffle_dataset: {true: {enable_data_shuffling: true}, false: {}}
  sft/train_on_prompt: {true: {sft_train_on_completion_only: false}, false: {sft_train_on_completion_only: true}}
  train_on_prompt: {"*": {}}
  chat_template:
    tokenizer_default*: {}
    jinja: {}
    "*": &named_template
      not_built: >-
        The model's own chat template is used. If that is another format, or the model has none, set chat_template_path
        to a Jinja file or to a model that has this one.
  template: {"*": *named_template}
  batching_strategy: {normal: {}, "*": {packing: true, not_built: "Rows are packed, so a batch may hold other examples."}}
  excess_length_strategy: {truncate: {}}
  truncation_mode: {keep_start: {}}
  metric_for_best_model: {loss: &by_loss {best_checkpoint_metric: eval_loss}, eval_loss: *by_loss}
  quantization_method: {bnb: {}, bitsandbytes: {}}
  sft/loss_type: {nll: {}, chunked_nll: {}}
  kto/loss_type: {kto: {}}
  simpo/loss_type: {simpo: {}}
  grpo/loss_type:
    grpo: {loss_agg_mode: sequence-mean-token-mean}
    dapo: {loss_agg_mode: token-mean}
    bnpo: {loss_agg_mode: token-mean, not_built: "Tokens are averaged over the batch, and not over each microbatch."}
    dr_grpo: {loss_agg_mode: sequence-mean-token-scale}
  importance_sampling_level: {token: {loss_algo: grpo}, sequence: {loss_algo: gspo}}
  scale_rewards:
    group: {scale_rewards: group}
    true: {scale_rewards: group}
    batch: {scale_rewards: batch}
    none: {scale_rewards: none}
    false: {scale_rewards: none}
  normalize_advantages: {true: {scale_rewards: batch}, false: {}}
  multi_objective_aggregation: {sum_then_normalize: {}}
methods: [optim, loss_type, quantization_method, importance_sampling_level, multi_objective_aggregation]

# engine/config/importing/ works these out. The key here is the one that a hint names.
computed:
  model_name_or_path: load_parameters_path
  model_revision: load_parameters_path=MODEL@REVISION
  train_from_scratch: model_name
  reinit_weights: model_name
  output_dir: run_name
  max_steps: steps
  num_train_epochs: num_epoch
  warmup_ratio: warmup_steps_fraction
  per_device_train_batch_size: per_device_batch_size
  max_length: max_target_length
  max_completion_length: max_target_length
  seed: init_weights_seed
  data_seed: data_shuffle_seed
  eval_strategy: eval_interval
  evals_per_epoch: eval_interval
  test_split_size: eval_holdout_fraction
  save_steps: checkpoint_period
  save_strategy: checkpoint_period
  saves_per_epoch: checkpoint_period
  report_to: enable_wandb
  wandb_project: wandb_project_name
  tensor_parallel_size: ici_tensor_parallelism
  context_parallel_size: ici_context_parallelism
  router_aux_loss_coef: load_balance_loss_weight
  lr_scheduler_kwargs.min_lr_rate: learning_rate_final_fraction
  use_peft: enable_lora
  adapter: enable_lora
  finetuning_type: enable_lora
  adapter_name_or_path: lora_restore_path
  lora_target_modules: lora_module_path
  lora_target_parameters: lora_module_path
  lora_target_linear: lora_module_path
  lora_modules_to_save: trainable_parameters_mask
  unfrozen_parameters: trainable_parameters_mask
  freeze_trainable_layers: trainable_parameters_mask
  load_in_4bit: weight_quantization=nf4
  load_in_8bit: weight_quantization=int8
  quantization_bit: weight_quantization
  dataset: dataset_path
  datasets: dataset_path
  train_dataset: dataset_path
  pretraining_dataset: dataset_path
  eval_dataset: eval_dataset_path
  test_datasets: eval_dataset_path
  dataset_config: hf_name
  dataset_train_split: train_split
  dataset_test_split: eval_split
  dataset_text_field: train_data_columns
  completion_only_loss: sft_train_on_completion_only
  assistant_only_loss: sft_train_on_completion_only
  chat_template_jinja: chat_template
  add_tokens: new_tokens
  processor_type: use_multimodal
  freeze_vision_tower: freeze_vision_encoder_params
  freeze_mm_modules: freeze_vision_encoder_params
  loss_weights: dpo_sft_weight
  pref_loss: dpo_algo
  reward_funcs: reward_functions

irrelevant:
  Secrets are never copied. Set HF_TOKEN, or the service's own variable, in the environment.:
    ["*hub_token", "*access_token", "*auth_token", "*api_key", "*_secret", "*_webhook_url", token, hf_token, secrets]
  Set these variables in the shell that runs the job.: [env]
  maxdeck shards the weights and the optimizer's state over all devices by default (FSDP).:
    [fsdp*, "ddp*", dist_config, dist_timeout, dp_shard_size, dp_size, local_rank, world_size, device, device_map,
    accelerator_config, parallelism_config, deepcompile, ds3_gather_for_generation, use_distributed_optimizer,
    overlap_grad_reduce, overlap_param_gather, init_config, cp_mode, ring_attn_func, heads_k_stride, sequence_parallel,
    pipeline_model_parallel_size, moe_token_dispatcher_type, expert_parallel_num_*, expert_parallel_token_capacity,
    use_mca, use_megatron_bridge, use_hyper_parallel, qlora_sharded_model_loading, average_tokens_across_devices]
  maxdeck shards by itself (FSDP). DeepSpeed's file is not read, so check that it sets no optimizer or schedule.: [deepspeed]
  maxdeck chooses what to recompute by the free memory. remat_policy overrides that.:
    [gradient_checkpointing*, activation_checkpointing*, activation_offloading, layer_offloading, selective_checkpointing,
    disable_gradient_checkpointing, enable_activation_checkpointing, use_reentrant_gc, use_unsloth_gc, recompute_granularity]
  maxdeck chooses its own kernels, and always compiles the step.:
    [attn_implementation, flash_att*, flash_optimum, flex_att*, xformers_attention, sdp_attention, sdpa_varlen,
    eager_attention, sage_attention, large_head_attention, gemma4_hybrid_attn_impl, fused_attn_kernel, "liger_*",
    "*use_liger_*", enable_liger_kernel, "lora_*_kernel", "use_*kernels", kernel_config, use_scattermoe, use_sonicmoe,
    experts_implementation, cut_cross_entropy, chunked_cross_entropy*, tiled_mlp*, torch_compile*, tf32, use_unsloth,
    unsloth_*, apply_rope_fusion, bias_activation_fusion, moe_grouped_gemm, llama4_linearized_experts, fp8_backend,
    fp8_enable_fsdp_float8_all_gather, use_kt, kt_*, mixed_precision, upcast_layernorm, upcast_lmhead_output,
    cast_lm_head_to_fp32, embeddings_skip_upcast, bf16_full_eval, fp16_full_eval, full_determinism]
  It only affects how PyTorch loads the model or uses memory.:
    [trust_remote_code, low_cpu_mem_usage, use_cache, use_cpu, cache_dir, offload_folder, max_memory, gpu_memory_limit,
    gc_steps, gc_collect_steps, torch_empty_cache_steps, experimental_skip_move_to_device, lora_on_cpu, model_type,
    model_class, cls_model_config, base_model_ignore_patterns, "is_*_derived_model", tokenizer_type, tokenizer_use_fast,
    use_fast_tokenizer, bnb_4bit_quant_storage, lora_task_type, lora_fan_in_fan_out, model_quantization_config*,
    quantize_moe_experts, resize_token_embeddings_to_32x, resize_vocab, num_labels, ignore_bias_buffers, torch_dtype,
    precompute_ref_batch_size, eval_accumulation_steps, prediction_loss_only, save_safetensors, full_finetune]
  maxdeck reads, tokenizes, pads and streams the data in its own way.:
    [dataloader_num_workers, dataloader_pin_memory, dataloader_p*, dataset_num_proc, dataset_processes,
    dataset_prepared_path, dataset_keep_in_memory, skip_prepare_dataset, preprocessing_*, overwrite_cache, tokenized_path,
    batching_workers, remove_unused_columns, pad_to_*, "*padding_free", batch_flattening, eval_packing, eval_sample_packing,
    sample_packing_*, multipack_real_batches, pretrain_multipack_*, streaming*, dataset_streaming, buffer_size,
    shuffle_merged_datasets, shuffle_before_merging_datasets, max_packed_sequence_len, use_packed_sequences]
  Padding is marked by its segment, so no padding token is needed.: [pad_token, special_tokens.pad_token]
  The token that ends a turn is found from the chat template.: [eot_tokens]
  maxdeck logs every step. `maxdeck monitor` shows the log.:
    [logging_*, log_level*, log_on_each_node, log_completions*, log_unique_prompts, num_completions_to_print, plot_loss,
    disable_tqdm, include_tkps, "include_*tokens*", debug, strict, skip_memory_metrics, print_param_status]
  maxdeck always trains, evaluates before the first step, and resumes a run by its name.:
    [do_train, do_eval, eval_on_start, auto_resume_from_checkpoints, overwrite_output_dir, greater_is_better]
  Completions are sampled in the training process, with no server.:
    [use_vllm, vllm*, use_transformers_*, cache_implementation, sample_backend, infer_backend]
  Use `maxdeck launch` to start a job on other machines.: [use_ray, ray_*, resources_per_worker]

# In the next three sections, a setting that is off, or that has its value in `neutral`, is irrelevant.

# These are not built, and the trained weights do not depend on them.
not_built_extras:
  After the run, push the model with `maxdeck convert RUN hf://OWNER/NAME`.: [push_to_hub, hub_*, push_dataset_to_hub]
  Export the run with `maxdeck convert`.: [export_*, save_only_model, save_ckpt_as_hf, merge_lora, pissa_convert]
  Metrics go to the run's log, TensorBoard and Weights & Biases only.:
    [use_swanlab, swanlab_*, use_mlflow, mlflow_*, hf_mlflow_*, use_comet, comet_*, use_trackio, trackio_*, project,
    use_otel_metrics, otel_*]
  Set it with the WANDB_* environment variables.: [wandb_entity, wandb_mode, wandb_watch, wandb_log_model, wandb_run_id]
  Evaluation measures the loss. See eval_prompts and `maxdeck eval` for more.:
    [do_causal_lm_eval, eval_causal_lm_metrics, eval_table_size, eval_max_new_tokens, max_new_tokens, do_bench_eval,
    bench_*, compute_accuracy, predict_with_generate, generate_samples, generate_during_eval, eval_on_each_dataset,
    eval_sequence_len, num_generations_eval, do_predict]
  The job stops on a loss that is not finite. See also skip_step_on_spikes.: [loss_watchdog_*]
  Use `maxdeck profile`.: [profiler_*, enable_torch_profiler]

not_built:
  The job starts at step 0. To start from those weights, name them in load_parameters_path.: [resume_from_checkpoint]
  Every row is trained on. Cut the file, or set steps.:
    [max_samples, "*].size", "*].num_samples", min_sample_len, dataset_exact_deduplication]
  Rows are batched in random order, and none is dropped to fill a batch.: [group_by_length, dataloader_drop_last]
  The batch size is never lowered by itself.: [auto_find_batch_size]
  No noise is added to the embeddings.: [neftune_noise_alpha]
  The cross-entropy has no label smoothing.: [label_smoothing_factor]
  All weights have one learning rate.: [loraplus_lr_ratio, embedding_lr, embedding_lr_scale, lr_groups]
  The schedule has its plain form.: [lr_quadratic_warmup, cosine_constant_lr_ratio, lr_div_factor, lr_scheduler_kwargs.*,
    lr_scheduler_config]
  The optimizer has maxdeck's defaults for these.: [optim_args, optim_config.*]
  The adapter starts as LoRA's does, with B at zero.: [pissa_init, pissa_iter, peft_init_lora_weights, peft]
  One rank and one alpha apply to every layer that lora_module_path matches.:
    [lora_rank_pattern, lora_alpha_pattern, peft_layers_to_transform, peft_layers_pattern]
  The scales of 4-bit weights are not quantized again.: [use_bnb_nested_quant]
  The tokenizer's own special tokens are used. new_tokens adds others.:
    [eos_token, special_tokens.*, added_tokens_overrides, new_special_tokens_config, split_special_tokens]
  The model's tokenizer.json and Jinja chat template are used.: [tokenizer_use_mistral_common, tokenizer_legacy, tool_format]
  Put the system message or the template's variables in the rows, or use row_template.:
    [default_system, default_system_message, chat_template_kwargs, enable_thinking, preserve_thinking]
  Every reply is in the loss. Give earlier ones a weight of 0 in the data.: [mask_history]
  The model's config is used as it is. Change it with keys such as architecture.rope_theta.:
    [rope_scaling, model_config, overrides_of_model_config, model_init_kwargs.*, base_model_config]
  Media are scaled by max_image_tokens and max_video_tokens.:
    [image_size, image_resize_algorithm, image_m*_pixels, video_m*_pixels, video_fps, video_maxlen, media_dir]
  The reference is always the model that the run starts from.: [ref_model, ref_model_adapters, sync_ref_model]
  The loss has its plain form, without this term.:
    [ld_alpha, use_weighting, f_divergence_type, pref_bco_weight, delta, top_entropy_quantile, use_adaptive_entropy,
    off_policy_mask_threshold, reward_clip_range]
  Completions are sampled by temperature, top-k and top-p alone.: [min_p, repetition_penalty, generation_kwargs]
  Each batch of completions is sampled for its own update.: [generation_batch_size, steps_per_generation]
  Use environment_path for rollouts of your own.: [rollout_func]

# Each of these makes the job a method that maxdeck lacks, so the file is refused.
refused:
  quantization-aware training: [qat]
  training on GPTQ weights: [gptq]
  1-bit training: [use_onebitllms]
  process reward modelling: [process_reward_model]
  ReLoRA: [relora, jagged_restart_steps, relora_steps]
  LISA: [lisa_n_layers]
  GaLore: [use_galore]
  APOLLO: [use_apollo]
  BAdam: [use_badam]
  Adam-mini: [use_adam_mini]
  LLaMA Pro: [use_llama_pro]
  mixture of depths: [mixture_of_depths]
  LongLoRA's shifted attention: [shift_attn, s2_attention]
  the DFT, ASFT or EAFT loss: [use_dft_loss, use_asft_loss, use_eaft_loss, use_eaft]
  Axolotl's text diffusion: [diffusion]
  distillation from log-probabilities in the rows: [kd_trainer]
  GKD's mixture of fixed and sampled answers: [lmbda, seq_kd]
  sparse fine-tuning: [llmcompressor]
  a trainer class of your own: [trainer_cls]

neutral:
  f_divergence_type: reverse_kl
  top_entropy_quantile: 1
  repetition_penalty: 1
  enable_thinking: true
  peft_init_lora_weights: true
  cosine_constant_lr_ratio: 0

# Axolotl's plugins that change only the speed or the reports.
harmless_plugins: [CutCrossEntropyPlugin, LigerPlugin, KernelsPlugin, ExpertParallelPlugin, SwanLabPlugin]

# Marks in the name of a model whose weights are stored in a quantized form that maxdeck does not read.
quantized_names: [gptq, awq, aqlm, bnb, nf4, nvfp4, 4bit, 8bit, int4, int8, w4a16, w8a8, gguf, exl2, prequantized]

# Regular expressions for maxdeck's weights, by the module's name in transformers.
modules:
  embed_tokens: ^embed\.
  wte: ^embed\.
  lm_head: ^unembed\.
  score: ^score
  norm: ^final_norm\.

# The Stanford Alpaca format, which is what Axolotl's `type: alpaca` writes before the answer.
alpaca_prompt: "Below is an instruction that describes a task{% if input %}, paired with an input that provides further
  context{% endif %}. Write a response that appropriately completes the request.\n\n### Instruction:\n{{ instruction }}\n\n{%
  if input %}### Input:\n{{ input }}\n\n{% endif %}### Response:\n"
