"""The conformance suite of values: what is sent, how it is sent, and how it is judged."""
