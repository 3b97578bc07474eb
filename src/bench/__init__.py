"""`despina bench`: loads a running server, and reports its speed."""
