"""`python -m nuclens` is the `nuclens` command."""

from nuclens.cli import run_process

run_process()
