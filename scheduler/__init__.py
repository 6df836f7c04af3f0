"""Who runs next and which pages they hold. Plain Python and NumPy."""
