"""From a lesson's one source to its solved and its learner's notebook."""
