"""The mirror: tables of the target that are kept equal to their source, row by row.

Start reading at call.py, which looks at each table (looking.py) and loads those that have changed
(loading.py). The *original* is a table as the source has it, and the *copy* as the target has it.
"""
