"""How each payload op shards."""
