"""The modules that model families are made of."""
