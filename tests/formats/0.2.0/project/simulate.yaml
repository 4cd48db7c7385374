model: acme/tiny
simulate:
  agents: 2
  document_text: The library may close.
  goal: Close it?
  rounds: 2
