"""One slide from end to end."""
