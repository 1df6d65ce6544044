# A small byte-level transformer, trained from scratch on the language reference that comes with
# Python. Needs no download. docs/command-line.md lists every key.
version: 1

model:
  name: byte-transformer
  width: 64
  layers: 2
  heads: 4

data:
  path: builtin:python-reference
  max_length: 48

train:
  steps: 60
  batch_size: 96
  max_physical_batch_size: 64
  learning_rate: 0.015
  warmup_steps: 5

privacy:
  target_epsilon: 3
  delta: 1e-5
  max_grad_norm: 1.0

parallel:
  strategy: fsdp

precision:
  dtype: bf16
