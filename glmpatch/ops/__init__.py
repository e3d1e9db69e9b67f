"""The tuned ops."""
