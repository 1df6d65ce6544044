version: 1
nproc: 2
task: causal_lm
model:
  name: byte-transformer
  tokenizer: null
  width: 8
  layers: 1
  heads: 2
lora:
  rank: null
  alpha: null
  dropout: 0.0
  targets: null
data:
  path: notes.txt
  eval_path: null
  eval_fraction: 0.05
  max_length: 16
  labels: null
  classes: null
  text_column: text
  prompt_column: null
  completion_column: null
  messages_column: null
  label_column: label
  image_column: image
  user_column: null
  max_records_per_user: null
  format: null
  encoding: null
  quotes: null
  skip_empty: false
train:
  steps: 12
  epochs: null
  batch_size: 24
  max_physical_batch_size: 64
  learning_rate: 0.015
  warmup_steps: 5
  schedule: linear
  optimizer: adamw
  momentum: 0.0
  weight_decay: 0.0
  eval_every: null
  activation_checkpointing: false
privacy:
  target_epsilon: 3.0
  noise_multiplier: null
  delta: 1.0e-05
  max_grad_norm: 1.0
  clipping: flat
  accountant: prv
  max_epsilon: null
checkpoint:
  every: null
parallel:
  strategy: fsdp
  shards: null
  cpu_offload: false
precision:
  dtype: fp32
  enabled: true
  fp16_type: null
  high_precision_layers:
  - norms
  loss_scaling_factor: null
  initial_loss_scale: null
  steps_per_increase: null
  min_loss_scale: null
  max_loss_scale: null
  log_loss_scale: false
  max_gradient_norm: null
  max_gradient_value: null
  matmul_precision: null
  reduce_dtype: null
  accept_approximate_epsilon: false
