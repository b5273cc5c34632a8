"""What a backend is, how one is found, and what it keeps between calls."""
