"""`python -m octavo`."""

from .cli import main

main()
