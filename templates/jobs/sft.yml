# Supervised fine-tuning on conversations. `maxdeck sft` starts from this file when it is given no other:
#
#   maxdeck sft load_parameters_path=HuggingFaceTB/SmolLM2-135M-Instruct dataset_path=chats.jsonl
#
# `maxdeck data preview sft.yml ...` shows which tokens are learned.
base_config: base.yml
use_sft: true
default_learning_rate: 2e-5
