"""Panels, and the widgets that show them."""
