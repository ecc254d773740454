# Run a sweep's jobs side by side: python train.py -m hydra/launcher=parallel ...  (needs hydra-joblib-launcher)
defaults:
  - joblib

n_jobs: 2
