"""Rates, the worst case of a call before it is made, and its cost afterwards."""
