"""`python -m raygnn`."""

from raygnn.cli import main

main()
