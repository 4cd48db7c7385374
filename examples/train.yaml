# A training script that checkpoints, on a pod that waits for you if it fails: podlease run examples/train.yaml
name: train
files: [train.py]
run: python train.py
env:
  LEARNING_RATE: 0.1
  EPOCHS: 20
debug: 15m
