# Three model-made residents debate a town's plan. Small enough for a laptop's CPU:
#   podlease run examples/simulation.yaml
# On a rented GPU, remove `model`, `vllm_args`, `rounds` and `agents` to get the tier's larger ones.
name: free-buses
model: HuggingFaceTB/SmolLM2-360M-Instruct
vllm_args: --max-model-len 2048  # a short context also means short posts
simulate:
  document: free-buses.md
  goal: Should the town make its buses free?
  rounds: 3
  agents: 3
  random_seed: 1
