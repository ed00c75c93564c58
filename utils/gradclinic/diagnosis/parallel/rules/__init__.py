"""One rule a file. Each reads plain records, and returns findings."""
