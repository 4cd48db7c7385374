"""Runs a batch on a podlease server with the `openai` package: python examples/openai_batch.py [MODEL]

Set PODLEASE_URL and PODLEASE_TOKEN first. Only the client's address, its key and the model are podlease's.
"""

import json
import os
import sys
import time

from openai import OpenAI

client = OpenAI(base_url=f"{os.environ['PODLEASE_URL']}/v1", api_key=os.environ["PODLEASE_TOKEN"])
model = sys.argv[1] if len(sys.argv) > 1 else "small"

requests = [
    {
        "custom_id": country,
        "method": "POST",
        "url": "/v1/chat/completions",
        "body": {
            "model": model,
            "messages": [{"role": "user", "content": f"What is the capital of {country}?"}],
            "max_tokens": 16,
            "temperature": 0,
        },
    }
    for country in ("France", "Japan", "Italy")
]
content = "".join(json.dumps(request) + "\n" for request in requests)
file = client.files.create(file=("capitals.jsonl", content.encode()), purpose="batch")

batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h", metadata={"budget": "1"}
)
while batch.status not in ("completed", "failed", "expired", "cancelled"):
    time.sleep(2)
    batch = client.batches.retrieve(batch.id)
print(f"{batch.id} is {batch.status}, with {batch.request_counts.completed} answers.")

for error in batch.errors.data if batch.errors else ():
    print(f"Line {error.line}: {error.message}" if error.line else error.message)
if batch.output_file_id:
    for line in client.files.content(batch.output_file_id).iter_lines():
        result = json.loads(line)
        print(f"{result['custom_id']}: {result['response']['body']['choices'][0]['message']['content']}")
if batch.error_file_id:
    for line in client.files.content(batch.error_file_id).iter_lines():
        result = json.loads(line)
        print(f"{result['custom_id']} failed: {result['error']['message']}")
