# Your own program, beside a model server: podlease run examples/script.yaml
name: capitals
model: HuggingFaceTB/SmolLM2-360M-Instruct
files: [capitals.py]
setup: pip install --quiet openai
run: python capitals.py
