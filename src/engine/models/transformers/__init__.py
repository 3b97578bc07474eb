"""The back end that runs a model in transformers' own code."""
