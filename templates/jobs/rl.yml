# Reinforcement learning from rewards. `maxdeck rl` starts from this file when it is given no other:
#
#   maxdeck rl load_parameters_path=Qwen/Qwen3-0.6B dataset_path=questions.jsonl num_batches=200
base_config: base.yml
use_rl: true
max_target_length: 1024
max_prefill_predict_length: 256  # The rest of a row is for the completion.
default_learning_rate: 3e-6
adam_b2: 0.99
