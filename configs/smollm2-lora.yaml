# Trains LoRA adapters for SmolLM2 on chats, with the loss on the answers:
#   launch/train.sh smollm2-lora data.path=chats.jsonl
version: 1

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

lora:
  rank: 8
  targets: [q_proj, k_proj, v_proj, o_proj]

data:
  path:
  messages_column: messages
  max_length: 256

train:
  steps: 20
  batch_size: 64
  max_physical_batch_size: 16
  learning_rate: 3e-3
  warmup_steps: 2

privacy:
  target_epsilon: 8
  delta: 1e-5
  max_grad_norm: 1.0
