"""A package, so that it wins over the top-level `tests` that some wheels install by mistake."""
