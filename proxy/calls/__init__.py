"""The call pipeline: one path from a request to the books, for every API and method."""
