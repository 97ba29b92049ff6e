"""The command line: python -m anyshard."""

from anyshard._cli import main

if __name__ == "__main__":
    main()
