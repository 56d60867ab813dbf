"""The places that hold files: one module for each kind."""
