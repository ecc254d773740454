"""Train, test or predict. The same as `lit-mm train`: `python train.py data/captions.csv model=smolvlm`."""

from lit_mm.cli.train import main

if __name__ == "__main__":
    main()
