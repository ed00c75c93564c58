"""Rosters and grade templates: reading them as spreadsheets save them, and filling them in."""
