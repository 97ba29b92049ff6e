"""The command line: python -m anyshard."""

from anyshard._pictures.cli import main

if __name__ == "__main__":
    main()
