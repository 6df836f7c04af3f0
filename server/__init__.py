"""Text in, text out. No torch."""
