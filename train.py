"""Train, test or predict. Takes Hydra overrides: `python train.py model=smolvlm trainer=ddp`."""

from lit_mm.cli.train import main

if __name__ == "__main__":
    main()
