"""`python -m teamrunner`, which is the `teamrunner` command."""

from teamrunner.cli import main

if __name__ == "__main__":
    main()
