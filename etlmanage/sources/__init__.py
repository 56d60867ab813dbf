"""The kinds of source. Each says what is pending, and `runtime/handout.py` hands that out."""
