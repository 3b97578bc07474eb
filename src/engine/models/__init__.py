"""One decoder, and one file for each model family."""
