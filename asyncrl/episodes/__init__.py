"""Episodes that an application drives. See docs/episodes.md."""
