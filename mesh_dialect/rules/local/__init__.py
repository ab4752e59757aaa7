"""Building the program that one device runs."""
