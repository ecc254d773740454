# Keeps far less state than AdamW. Add arguments of torch.optim.Adafactor with optimizer.NAME=VALUE.
name: adafactor
