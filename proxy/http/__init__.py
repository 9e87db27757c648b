"""The HTTP shell: routes, guards and connections."""
