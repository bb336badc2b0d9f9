# Every post-training job, from every kind of checkpoint. The task is to name the largest of four digits.
#
#   maxdeck suite run post-training                     tiny models, and no network
#   maxdeck suite run post-training --hardware v6e-8    Qwen3-0.6B; model=OWNER/NAME takes another
time_limit: 10m

variables:
  tokenizer: bytes
  shape: >
    base_emb_dim=64 base_mlp_dim=192 base_num_decoder_layers=2 base_num_query_heads=4 base_num_kv_heads=4 head_dim=16
    vocab_size=264 tokenizer_path=${tokenizer}
  start: ${shape}
  rows: max_target_length=128 global_batch_size=8
  rate: 3e-3
  small_rate: 3e-4
  sft_steps: 600
  rollouts: max_target_length=40 max_prefill_predict_length=32
  # These two are our own exports. For ones that MaxText wrote, run --only sft-from-maxtext, and give the `tokenizer`
  # and the model_name or decoder_block that fit.
  linen: ${to-linen}
  nnx: ${to-nnx}
  tune: sft dataset_path=${data}/chats.jsonl ${rows} learning_rate=${rate}
  reinforce: >
    rl load_parameters_path=${sft-from-maxdeck} dataset_path=${data}/questions.jsonl ${rollouts} batch_size=8
    eval_dataset_path=${data}/new-questions.jsonl reward_functions=math learning_rate=${small_rate}
  turns: environment_path=${here}/second_try.py reward_functions=environment max_turns=2 max_target_length=128

full_size:
  time_limit: 1h
  model: Qwen/Qwen3-0.6B
  tokenizer: ${model}
  shape: model_name=${model}
  start: load_parameters_path=${model}
  rows: max_target_length=1024 per_device_batch_size=2
  rate: 2e-5
  small_rate: 3e-6
  sft_steps: 40
  rollouts: max_target_length=80 max_prefill_predict_length=64

jobs:
  pretrain: train ${start} dataset_path=python-stdlib ${rows} learning_rate=${rate} steps=10
  sft-from-scratch:
    run: ${tune} ${shape} steps=20
    expect: loss falls
  sft-from-maxdeck:
    run: ${tune} load_parameters_path=${pretrain} steps=${sft_steps}
    expect: loss < 0.5
  to-linen: convert ${pretrain} ${out} --to maxtext --verify
  to-nnx: convert ${pretrain} ${out} --to maxtext --nnx --verify
  sft-from-maxtext:
    matrix: {tree: {linen: "${linen}", nnx: "${nnx}"}}
    run: ${tune} load_parameters_path=${tree} tokenizer_path=${tokenizer} steps=20
    expect: loss falls
  lora:
    run: ${tune} load_parameters_path=${pretrain} enable_lora=true learning_rate=1e-3 steps=20
    expect: loss falls
  dpo:
    run: >
      dpo load_parameters_path=${sft-from-maxdeck} dataset_path=${data}/pairs.jsonl max_target_length=64
      global_batch_size=16 learning_rate=${small_rate} steps=80
    expect: eval/accuracy > 0.9
  kto:
    run: >
      kto load_parameters_path=${sft-from-maxdeck} dataset_path=${data}/labelled.jsonl max_target_length=64
      global_batch_size=16 learning_rate=${small_rate} steps=80
    expect: eval/loss falls
  reward:
    run: >
      reward load_parameters_path=${sft-from-maxdeck} dataset_path=${data}/pairs.jsonl max_target_length=64
      global_batch_size=16 learning_rate=${small_rate} steps=80
    expect: eval/accuracy > 0.9
  on-policy-distillation:
    run: >
      distill --on-policy load_parameters_path=${pretrain} teacher_overrides.load_parameters_path=${sft-from-maxdeck}
      dataset_path=${data}/questions.jsonl ${rollouts} batch_size=8 learning_rate=${rate} steps=20 eval_interval=-1
    expect: loss falls
  distillation:
    run: >
      distill ${shape} teacher_overrides.load_parameters_path=${pretrain} dataset_path=python-stdlib ${rows}
      learning_rate=${rate} steps=20
    expect: loss falls
  rl:
    matrix: {algo: [grpo, gspo-token]}
    run: ${reinforce} loss_algo=${algo} num_batches=2
  longer-grpo:
    run: ${reinforce} num_batches=60 num_iterations=2 eval_interval=40
    expect: eval/accuracy rises by 0.2
  multi-turn:
    run: ${reinforce} ${turns} num_batches=30 eval_interval=-1
    expect: [turns > 1, reward rises]
  asynchronous:
    run: ${reinforce} ${turns} num_batches=30 eval_interval=-1 off_policy_steps=2
    expect: [staleness > 1, reward rises]
  two-hosts:
    run: launch local -n 2 ${reinforce} ${turns} num_batches=2 eval_interval=-1 hardware=cpu
    expect: turns > 1
