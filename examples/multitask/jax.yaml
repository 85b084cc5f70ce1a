# Two tasks on one backbone: rankguard train --worker_num=2 jax.yaml
backend: jax

model:
  shared_dict:
    trunk:
      factory: jax_parts:backbone
      args: {width: 128, dropout: 0.05}
  model_dict:
    letters:
      backbone: trunk
      head:
        factory: jax_parts:linear
        args: {in_features: 128, out_features: 128}
    tokens:
      backbone: trunk
      head:
        factory: jax_parts:linear
        args: {in_features: 128, out_features: 7}

loss: jax_parts:classification

optimizer:
  type: adamw
  weight_decay: 0.01

learning_rate:
  type: cosine
  start_lr: 1e-2
  stop_lr: 1e-4
  warmup_steps: 20

training:
  numb_steps: 400
  seed: 1
  gradient_max_norm: 1
  disp_freq: 50
  save_freq: 100
  model_prob: {letters: 2, tokens: 1}
  data_dict:
    letters:
      training_data: {factory: "corpus:next_letter", args: {split: train}, batch_size: 256}
      validation_data: {factory: "corpus:next_letter", args: {split: validation}, batch_size: 2048}
    tokens:
      training_data: {factory: "corpus:token_kind", args: {split: train}, batch_size: 256}
      validation_data: {factory: "corpus:token_kind", args: {split: validation}, batch_size: 2048}

validating:
  full_validation: true
  full_val_start: 0.25
  validation_freq: 100
  max_best_ckpt: 2
