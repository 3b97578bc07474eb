"""What a request returns, and how that is made from the engine core's tokens."""
