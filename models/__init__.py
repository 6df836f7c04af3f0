"""The decoder and its checkpoint loader."""
