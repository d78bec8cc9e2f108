# DyME on ChartQA with OneVision-0.5B, as QLoRA. Give --output_dir, and in --data_path ChartQA's training
# questions with a hint each, in DyME's layout. For plain GRPO, which needs no hints, add --loss_type grpo.
model_name_or_path: llava-hf/llava-onevision-qwen2-0.5b-ov-hf
bits: 4
lora_enable: true
loss_type: dyme
# DyME's own rule for right answers, with ChartQA's 5% on held-out numbers.
reward: [format, relaxed_accuracy, thinking]
num_generations: 8
max_completion_length: 300
model_max_length: 8192
eval_ratio: 0.02
max_eval_samples: 256
eval_steps: 100
learning_rate: 8.0e-5
weight_decay: 0.01
warmup_ratio: 0
# 32 prompts a step, as published.
per_device_train_batch_size: 2
gradient_accumulation_steps: 16
