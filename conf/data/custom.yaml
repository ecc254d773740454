# No entries. A dataset's path on the command line chooses this file, and adds its own.
train: {}
