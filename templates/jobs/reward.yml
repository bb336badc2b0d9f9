# A reward model, from chosen and rejected answers. `maxdeck reward` starts from this file when it is given no other:
#
#   maxdeck reward load_parameters_path=HuggingFaceTB/SmolLM2-135M-Instruct dataset_path=pairs.jsonl
base_config: base.yml
use_reward: true
default_learning_rate: 2e-5
