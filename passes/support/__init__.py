"""What several passes use. Nothing here is a pass."""
