"""Speculative decoding: proposers offer tokens, and one step of the model checks them all."""
