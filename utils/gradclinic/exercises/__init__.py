"""One module a lesson: each exercise's check and hints. See docs/writing-exercises.md."""
