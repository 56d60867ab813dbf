"""What the checks share: their base class, the findings of a run, and advice."""
