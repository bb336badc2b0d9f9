# Which mesh axes divide each logical axis. docs/parallelism.md explains them.
default:
  batch: [diloco, data, pipeline, fsdp, expert]
  length: [context, sequence]
  embed: [pipeline, fsdp, context, expert, sequence]
  expert: [expert]
  heads: &tensor [tensor_sequence, tensor]
  kv_heads: *tensor
  mlp: *tensor
  vocab: *tensor

# Changes to those, which custom_mesh_and_rule chooses by name.
named:
  pure-fsdp: {embed: [fsdp]}  # Weights are whole along every other axis.
  ep-as-cp: {batch: [diloco, data, pipeline, fsdp], length: [context, expert, sequence]}  # For few, long rows.
  cp-as-ep: {expert: [context, expert]}
  ep-as-dp: {embed: [pipeline, fsdp, context, sequence]}  # Only the experts are divided by their axis.
  shard-exp-on-fsdp: {expert: [fsdp, expert]}  # Experts are stored whole, and still gathered for use.
