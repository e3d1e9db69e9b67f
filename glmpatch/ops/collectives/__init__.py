"""What the ops that exchange data between ranks have in common."""
