"""Tokens in, tokens out. Empty so that the front process can import `messages` without torch."""
