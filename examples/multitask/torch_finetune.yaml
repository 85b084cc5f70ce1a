# Adapts the head that predicts prose to source code. After torch.yaml:
# rankguard train --worker_num=2 --finetune model.ckpt --output finetuned/out.json torch_finetune.yaml
backend: torch

model:
  finetune_head: letters
  backbone:
    factory: torch_parts:Backbone
    args: {width: 128}
    trainable: false
  head:
    factory: torch.nn:Linear
    args: {in_features: 128, out_features: 128}

loss: torch_parts:classification

learning_rate:
  type: cosine
  start_lr: 1e-2

training:
  numb_steps: 200
  seed: 1
  disp_freq: 50
  disp_file: finetuned/lcurve.out
  save_ckpt: finetuned/model.ckpt
  training_data: {factory: "corpus:next_code", args: {split: train}, batch_size: 256}
  validation_data: {factory: "corpus:next_code", args: {split: validation}, batch_size: 2048}
