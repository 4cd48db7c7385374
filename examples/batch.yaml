# One model call for each row of a table: podlease run examples/batch.yaml
name: rider-comments
model: HuggingFaceTB/SmolLM2-360M-Instruct
batch:
  input: rider-comments.csv
  prompt: "A bus rider wrote: {comment}\nIs the rider happy or unhappy?"
  max_tokens: 48
  schema:
    type: object
    properties:
      mood: {enum: [happy, unhappy]}
    required: [mood]
    additionalProperties: false
