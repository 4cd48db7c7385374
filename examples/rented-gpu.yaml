# A batch on a rented GPU: podlease run examples/rented-gpu.yaml --provider runpod
name: first-rental
model: Qwen/Qwen3-14B
batch:
  input: rider-comments.csv
  prompt: "A bus rider wrote: {comment}\nIs the rider happy or unhappy? Answer in one word."
  max_tokens: 8
gpu: auto
budget: $1
