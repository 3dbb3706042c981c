"""`python -m jaxfluid.cli`, which is how the command starts its workers."""

from jaxfluid.cli._commands import main

if __name__ == "__main__":
    main()
