"""The DSA indexer for decode: scores every cached key, and selects the best exactly."""
