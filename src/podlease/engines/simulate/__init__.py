"""The `simulate` engine: personas drawn from a document debate a question, round by round."""
