"""The lessons' pictures. `picture` and `palette` are common to all; the rest draw one each."""
