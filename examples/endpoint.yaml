# A model at an OpenAI base URL, for an hour at most: podlease run examples/endpoint.yaml
name: chat
model: HuggingFaceTB/SmolLM2-360M-Instruct
endpoint: {idle: 15m}
timeout: 1h
budget: $5
