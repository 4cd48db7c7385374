# A typical SkyPilot or dstack task, as a podlease job:
#   podlease run examples/from-skypilot.yaml --provider runpod
name: train
gpu: A100:2
disk: 100GB
files: [train.py]
env:
  LEARNING_RATE: 0.1
  EPOCHS: 20
run: python train.py
timeout: 2h
budget: $10
