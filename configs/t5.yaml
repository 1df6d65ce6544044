# Fine-tunes T5 in bf16, on a table with the columns prompt and completion:
#   launch/train.sh t5 data.path=pairs.jsonl
version: 1
task: seq2seq

model:
  name: google-t5/t5-small

data:
  path:
  max_length: 128

train:
  steps: 20
  batch_size: 64
  max_physical_batch_size: 16
  learning_rate: 1e-3
  warmup_steps: 2

privacy:
  target_epsilon: 8
  delta: 1e-5
  max_grad_norm: 1.0

precision:
  dtype: bf16
