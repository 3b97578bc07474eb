"""Text encoders in transformers' code: a base model, whose keys last for one step."""
