# Teaches DistilGPT2 to write texts like yours, for `fsdp-dp generate`:
#   launch/train.sh synthetic data.path=notes.csv output_dir=runs/notes
# With data.labels=a,b,c it learns to write a text for a given label.
version: 1

model:
  name: distilbert/distilgpt2

lora:
  rank: 8

data:
  path:
  max_length: 64

train:
  steps: 50
  batch_size: 256
  max_physical_batch_size: 32
  learning_rate: 5e-3
  warmup_steps: 3

privacy:
  target_epsilon: 8
  delta: 1e-5
  max_grad_norm: 1.0
