"""`despina bench`: a load generator that reports a running server's speed."""
