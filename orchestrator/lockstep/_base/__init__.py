"""Provides what every layer needs: errors, text, files, the cache and progress."""
