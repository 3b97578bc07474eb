"""Tool calls and reasoning: how each model writes them, and how its reply is taken apart."""
