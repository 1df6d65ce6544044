# The tanh CNN of Tramèr and Boneh (2021), with their settings. The paths are those of Debian's
# dataset-fashion-mnist package. The data set is by Xiao, Rasul and Vollgraf (Zalando Research).
version: 1
task: image_classification

model:
  name: tanh-cnn

data:
  path: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  eval_path: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  classes: 10

train:
  epochs: 40
  batch_size: 2048
  max_physical_batch_size: 384
  optimizer: sgd
  learning_rate: 4
  momentum: 0.9
  schedule: constant

privacy:
  noise_multiplier: 2.15
  delta: 1e-5
  max_grad_norm: 0.1

parallel:
  strategy: fsdp

precision:
  dtype: fp32
