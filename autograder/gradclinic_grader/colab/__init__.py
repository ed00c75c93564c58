"""The Colab edition: notebooks that each set themselves up."""
