"""`etlmanage import-talend`: copying the history that Talend's JobInstance components have kept.

`reading.py` reads Talend's rows, `converting.py` makes instances of them, and `statements.py`
stores those. `handovers.py` says where the jobs that replace Talend's should start.
"""
