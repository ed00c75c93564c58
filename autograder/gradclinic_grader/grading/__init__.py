"""From normalised notebooks to the gradebook: what is run, what it earns, and where it is kept."""
