"""The command line. Each command has a file with a `main`, which is imported only when that command is run."""
