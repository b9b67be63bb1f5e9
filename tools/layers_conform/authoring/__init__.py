"""Commands that write source: `new` and `sync`."""
