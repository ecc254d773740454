# Any other argument of torch.optim.SGD can be given as optimizer.NAME=VALUE.
name: sgd
momentum: 0.9
nesterov: null
