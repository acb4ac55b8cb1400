"""One module for each subcommand. Each imports the library only when run, to keep --help quick."""
