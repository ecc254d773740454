# Any other argument of Lightning's Trainer can be given as trainer.NAME=VALUE.
accelerator: auto  # The kind of device: `cpu`, `gpu`, or `auto` for the best that there is.
strategy: auto  # How several devices share the work. `trainer=ddp` and `trainer=fsdp` set it.
devices: 1  # How many devices each machine uses.
num_nodes: 1  # How many machines the run has.
precision: null  # Default: bf16-mixed on GPUs that have it, 16-mixed on others, 32-true on the CPU.
max_steps: -1  # Stop after this many optimizer steps. -1 sets no such limit.
max_epochs: null  # Stop after this many epochs. Without either limit, `default_epochs` holds.
accumulate_grad_batches: 1  # How many batches make one optimizer step.
gradient_clip_val: 1.0  # The gradient's norm is clipped to this.
val_check_interval: null  # Validate after every so many training batches. Default: at the end of an epoch.
check_val_every_n_epoch: 1  # Validate only in every so many epochs.
limit_val_batches: null  # The most batches of each val entry. Default: all.
limit_test_batches: null  # The most batches of each test entry. Default: all.
num_sanity_val_steps: 0  # How many val batches to try before training.
log_every_n_steps: 10  # How often the logger gets the training's values.
enable_progress_bar: true  # Show a progress bar.
enable_model_summary: false  # Print the model's parts and their sizes.
