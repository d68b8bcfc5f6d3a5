"""BlockSparseDot: the operator, its kernel families, and the tables that drive them."""
