"""Octavo: a paged KV-cache inference server."""
