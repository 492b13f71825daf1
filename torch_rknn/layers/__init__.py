"""Modules whose parameters are packed, and the float views that model code sees of them."""
