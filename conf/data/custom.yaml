# No entries. Add yours: +data.train.NAME.path=PATH +data.train.NAME.task=TASK
train: {}
