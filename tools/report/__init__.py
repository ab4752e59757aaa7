"""The parts of mesh-report: gathering the facts, and showing them as text, JSON or a page."""
