"""Reads GGUF files, and describes what they hold in the terms of a transformers checkpoint."""
