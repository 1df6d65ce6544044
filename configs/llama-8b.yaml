# Fine-tunes all of Llama 3.1 8B on 8 GPUs of 80 GB. NOT RUN: it has been checked only with
#   fsdp-dp plan llama-8b --records 1000000
version: 1
nproc: 8

model:
  name: meta-llama/Llama-3.1-8B

data:
  path:
  eval_fraction: 0.002
  max_length: 2048

train:
  epochs: 2
  batch_size: 2048
  # Three records fit without checkpointing. On smaller GPUs, set activation_checkpointing: true.
  max_physical_batch_size: 3
  learning_rate: 5e-5
  warmup_steps: 20

privacy:
  target_epsilon: 8
  delta: 1e-7
  max_grad_norm: 1.0

checkpoint:
  every: 50

precision:
  dtype: bf16
