"""What to tell the user about each way of writing to a tensor, and of cutting a graph."""
