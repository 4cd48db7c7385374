batch:
  concurrency: 1
  input: rows.csv
model: acme/tiny
