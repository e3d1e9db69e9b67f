"""Starting a server, and checking and measuring one that runs."""
