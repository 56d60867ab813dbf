"""Ordinary life, played against a model. It keeps to the public API of 0.2.0, which plays it too.

`scene` has the databases and the jobs, `model` the rules, and `machine` the events.
"""
