"""Doing finished increments again: who asks for that, who follows, and what it would lose."""
