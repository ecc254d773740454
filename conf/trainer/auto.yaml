# Any other argument of Lightning's Trainer can be given as trainer.NAME=VALUE.
accelerator: auto
strategy: auto
devices: 1
num_nodes: 1
precision: null  # bf16-mixed on GPUs that have it, 16-mixed on others, 32-true on the CPU
max_steps: -1
max_epochs: null
accumulate_grad_batches: 1
gradient_clip_val: 1.0
val_check_interval: null
check_val_every_n_epoch: 1
limit_val_batches: null
limit_test_batches: null
num_sanity_val_steps: 0
log_every_n_steps: 10
enable_progress_bar: true
enable_model_summary: false
