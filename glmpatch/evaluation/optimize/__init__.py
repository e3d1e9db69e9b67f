"""`glmpatch optimize`: searches for the fastest settings, gates them, and confirms the gain."""
