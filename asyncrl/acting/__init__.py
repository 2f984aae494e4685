"""Actors, and what turns their steps into segments."""
