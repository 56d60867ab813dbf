"""Jobs under random faults, and a check of the promises. docs/internals/chaos.md has the method.

jobs       the scripts under test, which note what they do in the journal
worker     one forked process: a run of a job, or an operator's command
conductor  starts workers and deals out the faults
check      the promises, judged by the target's rows and the journal
"""
