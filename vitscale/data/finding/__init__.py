"""From what the user typed to a list of shards, and what their side files say."""
