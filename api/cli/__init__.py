"""The `lockstep` command. A module with a `register` function adds a subcommand."""
