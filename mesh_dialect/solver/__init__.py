"""The solver decides how each op is split: the axes of each factor, and what stays partial."""
