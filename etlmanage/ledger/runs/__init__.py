"""The record of runs: their starts, their life, their ends, and which resumes which."""
