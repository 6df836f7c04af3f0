"""Constrained output. A grammar is an untrusted program, so llguidance runs each in a process of its own."""
