"""Chooses each request's next token from its logits."""
