"""The live display: a canvas for charts, the parts of a board, and the dashboard made of them."""
