"""Steps and whole requests on a TP=8 node, or on one rank of it beside a stand-in for the rest."""
