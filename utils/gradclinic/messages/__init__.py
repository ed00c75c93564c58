"""What PyTorch's errors and warnings mean, and which lesson teaches each. Imports no torch.

A paste goes through `cleaning` (plain lines, rank by rank), `tracebacks` (the messages, apart
from source lines), `matching` (each message's entry), `triage` (which of them matters) and
`answer` (words). The entries are data, in `entries/`; `index` writes docs/errors.md from them.
"""
