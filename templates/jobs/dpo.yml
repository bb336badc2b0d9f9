# Learning from chosen and rejected answers. `maxdeck dpo` starts from this file when it is given no other:
#
#   maxdeck dpo load_parameters_path=HuggingFaceTB/SmolLM2-135M-Instruct dataset_path=pairs.jsonl
base_config: base.yml
use_dpo: true
default_learning_rate: 1e-6
