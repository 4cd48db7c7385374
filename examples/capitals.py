"""A tiny evaluation. Any program works: podlease only sets variables and reads `progress=` lines."""

import json
import os
from pathlib import Path

from openai import OpenAI

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi"}

client = OpenAI()  # reads OPENAI_BASE_URL and OPENAI_API_KEY
answers = []
for country, capital in CAPITALS.items():
    completion = client.chat.completions.create(
        model=os.environ["PODLEASE_MODEL"],
        messages=[{"role": "user", "content": f"What is the capital of {country}?"}],
        max_tokens=16,
        temperature=0,
    )
    answer = completion.choices[0].message.content or ""
    answers.append({"country": country, "answer": answer, "correct": capital in answer})
    print(f"progress={len(answers)}/{len(CAPITALS)}", flush=True)

# Whatever is in this folder comes back, however the job ends.
output = Path(os.environ["PODLEASE_OUTPUT_DIR"])
(output / "answers.json").write_text(json.dumps(answers, indent=2), encoding="utf-8")

# In a sweep, each number in summary.json becomes a column of the table that compares the runs.
summary = {"correct": sum(answer["correct"] for answer in answers), "questions": len(answers)}
(output / "summary.json").write_text(json.dumps(summary), encoding="utf-8")
print("{correct} of {questions} correct".format_map(summary))
