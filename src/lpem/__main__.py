"""`python -m lpem`."""

from lpem.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
