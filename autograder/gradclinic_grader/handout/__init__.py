"""What a class is handed: notebooks, the learner's library, and a note on installing it."""
