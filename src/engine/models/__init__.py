"""The model families, one in each file. All of them run on the same decoder."""
