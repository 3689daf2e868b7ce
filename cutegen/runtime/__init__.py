"""Compiling, caching, loading and launching. Nothing here knows any particular kernel."""
