# Fine-tunes DistilBERT as a classifier, on a table with the columns text and label:
#   launch/train.sh distilbert data.path=tickets.csv data.labels=billing,delivery,other
version: 1
task: text_classification

model:
  name: distilbert/distilbert-base-uncased

data:
  path:
  labels:
  max_length: 128

train:
  steps: 40
  batch_size: 256
  max_physical_batch_size: 32
  learning_rate: 1e-3
  warmup_steps: 4

privacy:
  target_epsilon: 8
  delta: 1e-5
  max_grad_norm: 1.0
