"""Gap patterns, scores and the report."""
