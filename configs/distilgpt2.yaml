# Fine-tunes all of DistilGPT2 on your text file, one record a line:
#   launch/train.sh distilgpt2 data.path=notes.txt
version: 1

model:
  name: distilbert/distilgpt2

data:
  path:
  max_length: 64

train:
  steps: 50
  batch_size: 64
  max_physical_batch_size: 16
  learning_rate: 3e-4
  warmup_steps: 5

privacy:
  target_epsilon: 8
  delta: 1e-5
  max_grad_norm: 1.0

parallel:
  strategy: fsdp

precision:
  dtype: bf16
