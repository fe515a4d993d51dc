"""Entry point of `python -m iid_correct`."""

from iid_correct.cli import main

main()
