# Learning from answers that are each labelled good or bad. `maxdeck kto` starts from this file when it is given no other:
#
#   maxdeck kto load_parameters_path=HuggingFaceTB/SmolLM2-135M-Instruct dataset_path=labelled.jsonl
base_config: base.yml
use_kto: true
default_learning_rate: 1e-6
