"""Plans a run and carries it out, from the command line or under pytest."""
