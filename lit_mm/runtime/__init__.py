"""What every stage needs of the process and the machine: the cache, seeds, signals, shared memory and the terminal."""
