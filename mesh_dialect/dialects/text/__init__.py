"""The parts of our reader and printer."""
