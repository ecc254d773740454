# The rates and the weight decay are model.lr and model.weight_decay. Null keeps the default.
name: adamw
betas: null
eps: null
fused: null  # Update all weights in one kernel. Default: on a GPU.
