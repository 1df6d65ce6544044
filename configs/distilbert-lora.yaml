# Trains LoRA adapters and a head that make DistilBERT a classifier, on the columns text and label:
#   launch/train.sh distilbert-lora data.path=tickets.csv data.labels=billing,delivery,other
# The settings were tuned on about 40,000 public records; see docs/tuning.md.
version: 1
task: text_classification

model:
  name: distilbert/distilbert-base-uncased

lora:
  rank: 8
  alpha: 64
  targets: [q_lin, v_lin]

data:
  path:
  labels:
  max_length: 128

train:
  steps: 60
  batch_size: 512
  max_physical_batch_size: 48
  learning_rate: 3e-3
  warmup_steps: 4

privacy:
  target_epsilon: 8
  delta: 1e-5
  max_grad_norm: 1.0
