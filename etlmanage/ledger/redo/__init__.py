"""Doing finished increments again: the requests, the consumers that follow, and what is lost."""
