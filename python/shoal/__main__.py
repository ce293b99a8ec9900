"""`python -m shoal` is the `shoal` command."""

from ._cli import main

if __name__ == "__main__":
    raise SystemExit(main())
