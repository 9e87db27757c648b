"""The books, pricing, ceilings, gaps and reports. Knows no HTTP.

Everything in this package is internal; docs/compatibility.md lists what is public.
"""
