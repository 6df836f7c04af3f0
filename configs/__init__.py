"""Settings, and a model and its cache as plain data. No torch."""
