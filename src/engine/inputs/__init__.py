"""Turns what a client sent into requests for the engine core."""
