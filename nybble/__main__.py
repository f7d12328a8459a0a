"""`python -m nybble`, which is how torchrun starts a server."""

from nybble.cli import main

if __name__ == "__main__":
    main()
