# Does news of a sponsor move a panel of your own people? Two scenarios, each run under five seeds:
#   podlease run examples/study.yaml --out study
name: free-buses-study
tier: small
budget: $3
simulate:
  document: free-buses.md
  goal: Should the town make its buses free?
  personas: residents.csv
  rounds: 4
  replicates: 5
  random_seed: 1
  interview:
    - What would change your mind?
sweep:
  simulate.events:
    - []
    - [{round: 3, text: "The factory will pay for the buses, so tax will not rise."}]
