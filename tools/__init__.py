"""Commands that measure, size and convert."""
