"""Other dialects' ops that xDSL lacks or gets wrong, and our reader and printer."""
