"""Structured output: grammars that llguidance compiles and follows in processes of their own."""
